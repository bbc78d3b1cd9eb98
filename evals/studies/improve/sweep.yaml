# Study C's baseline: training on the right answers alone, with no comparison.
variants:
  sft: {lambdas: [0], loss_type: [sft], loss_weights: [1]}
