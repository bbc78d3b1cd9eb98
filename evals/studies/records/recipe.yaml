# Over improve's own recipe, which would train on so few prompts for longer than two CPU cores allow.
num_train_epochs: 1
pairs_per_step: 2
