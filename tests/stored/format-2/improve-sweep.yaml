variants: {}
