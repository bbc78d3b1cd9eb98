"""`python -m factual_dpo` is the `factual-dpo` command."""

from factual_dpo.cli.app import main

if __name__ == "__main__":
    main()
