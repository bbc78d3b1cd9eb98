import numpy as np
import pytest
from scipy import stats

from factual_dpo.evaluation.statistics import aggregate_with_interval, estimate, mean_with_interval, paired_difference

TRIALS = 1500


def coverage(*, seeds, seed_noise, prompts=150, items=1, unscored=0.0, shift=0.4):
    """Answers hallucinate where a prompt's difficulty, the seed's luck and their own add up to more than a bar."""
    random = np.random.default_rng(0)
    prompt_ids = np.repeat(np.arange(prompts), items)
    spread = np.sqrt(1 + 0.3**2 + 0.7**2 + seed_noise**2)
    truth = stats.norm.cdf((-0.5 - shift) / spread) - stats.norm.cdf(-0.5 / spread)

    def arm(difficulty, bar):
        own = random.normal(0, 0.3, prompts)[prompt_ids] + random.normal(0, seed_noise, (seeds, 1))
        values = difficulty + own + random.normal(0, 0.7, (seeds, len(prompt_ids))) > bar
        return np.where(random.random(values.shape) < unscored, np.nan, values)

    covered = 0
    for _ in range(TRIALS):
        difficulty = random.normal(size=prompts)[prompt_ids]
        low, high = paired_difference(arm(difficulty, 0.5 + shift), arm(difficulty, 0.5), prompt_ids).interval
        covered += low <= truth <= high
    return covered / TRIALS


@pytest.mark.parametrize(
    "setting",
    [
        {"seeds": 1, "seed_noise": 0},
        {"seeds": 1, "seed_noise": 0, "prompts": 50},
        {"seeds": 1, "seed_noise": 0, "prompts": 40, "items": 10},
        {"seeds": 2, "seed_noise": 0.3},
        {"seeds": 3, "seed_noise": 0},
        {"seeds": 3, "seed_noise": 0.1},
        {"seeds": 3, "seed_noise": 0.3},
        {"seeds": 3, "seed_noise": 0.3, "unscored": 0.1, "items": 4},
        {"seeds": 5, "seed_noise": 0.3},
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_interval_covers_the_true_difference_in_92_to_98_per_cent_of_trials(setting):
    covered = coverage(**setting)
    print(f"{setting}: {covered:.1%}")
    assert 0.92 <= covered <= 0.98


def test_two_seeds_that_do_not_matter_err_on_the_wide_side():
    """Two seeds say too little of their own spread for one interval to be tight here and safe under seed noise."""
    covered = coverage(seeds=2, seed_noise=0)
    print(f"two seeds, without seed noise: {covered:.1%}")
    assert covered >= 0.95


def test_one_seed_cannot_see_seed_noise():
    """The reason for the verdict's caveat, and proof that the simulation can fail."""
    covered = coverage(seeds=1, seed_noise=0.3)
    print(f"one seed, with seed noise: {covered:.1%}")
    assert covered < 0.7


def test_the_interval_is_scipys_bootstrap_for_many_prompts():
    values = np.random.default_rng(0).exponential(size=500)
    theirs = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert estimate(values, range(500)).interval == pytest.approx(theirs, abs=0.05 * (theirs.high - theirs.low))


def test_the_interval_is_students_where_only_seeds_differ():
    seeds = np.array([0.1, 0.2, 0.6])
    result = estimate(np.repeat(seeds[:, None], 20, axis=1), range(20))
    assert result.interval == pytest.approx(stats.ttest_1samp(seeds, 0).confidence_interval())


def test_copies_of_a_prompt_add_no_certainty():
    values = np.random.default_rng(0).normal(size=30)
    copied = estimate(np.repeat(values, 10), np.repeat(range(30), 10))
    assert copied.interval == pytest.approx(estimate(values, range(30)).interval)


def test_unscored_values_are_counted_apart():
    result = mean_with_interval([1.0, None, 0.0, 1.0, None], list("abcde"))
    assert (result["value"], result["items"], result["unscored"]) == (pytest.approx(2 / 3), 3, 2)
    assert mean_with_interval([None], ["a"]) == {"value": None, "interval": None, "items": 0, "unscored": 1}
    assert mean_with_interval([], [])["value"] is None


def test_a_single_prompt_has_no_interval():
    assert mean_with_interval([1.0, 0.0], ["a", "a"]) == {"value": 0.5, "interval": None, "items": 2, "unscored": 0}


def test_a_difference_uses_only_the_items_that_both_have_scored():
    result = paired_difference([[1, 1, np.nan, 0]], [[0, np.nan, 1, 0]], list("abcd"))
    assert (result.value, result.prompts) == (0.5, 2)


@pytest.mark.parametrize("count", [2, 8, 200])
def test_equal_shares_are_no_more_certain_than_the_exact_interval_allows(count):
    low, high = mean_with_interval([1.0] * count, range(count), "accuracy")["interval"]
    assert low <= stats.binomtest(count, count).proportion_ci().low + 1e-9 and high == 1
    assert mean_with_interval([0.3] * count, range(count), "margin")["interval"] is None


@pytest.mark.parametrize("prompts", [2, 5, 8, 25, 60])
def test_the_interval_of_a_share_holds_on_few_prompts_and_near_its_ends(prompts):
    counts = np.arange(prompts + 1)
    ends = np.array([estimate(1.0 * (counts[1:] <= k), range(prompts), metric="accuracy").interval for k in counts])
    worst = min(
        stats.binom.pmf(counts, prompts, truth)[(ends[:, 0] <= truth) & (truth <= ends[:, 1])].sum()
        for truth in np.linspace(0.01, 0.99, 99)
    )
    print(f"a share of {prompts} prompts, at worst: {worst:.1%}")
    assert worst >= 0.92


def test_a_figure_that_is_no_mean_resamples_whole_prompts():
    values = np.random.default_rng(0).exponential(size=6).tolist()
    once = aggregate_with_interval(np.mean, values, range(6), "perplexity")
    copied = aggregate_with_interval(np.mean, values * 10, [*range(6)] * 10, "perplexity")
    assert copied["interval"] == pytest.approx(once["interval"])
    assert aggregate_with_interval(np.mean, [2.0] * 8, range(8), "perplexity")["interval"] is None
