# The held-out pairs alone, which needs no download. This is what a run or a sweep gets without a suite.
pairs: true
