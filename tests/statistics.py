"""Whether draws fit a distribution."""

import torch


def assert_drawn_from(tokens, probabilities):
    """Pearson's chi-square test at the 0.01% level, with rare tokens pooled."""
    probabilities = probabilities.double().cpu()
    counts = torch.as_tensor(tokens).cpu().bincount(minlength=len(probabilities)).double()
    assert counts[probabilities == 0].sum() == 0, "an impossible token was sampled"
    expected = probabilities * counts.sum()
    common = expected >= 5
    observed, wanted = (torch.cat([x[common], x[~common].sum()[None]]) for x in (counts, expected))
    observed, wanted = observed[wanted > 0], wanted[wanted > 0]
    assert len(wanted) > 2, "too few outcomes to test"
    statistic = ((observed - wanted) ** 2 / wanted).sum()
    chance = torch.special.gammaincc(torch.tensor((len(wanted) - 1) / 2), statistic / 2)
    assert chance > 1e-4, f"chi-square is {statistic:.1f} over {len(wanted)} outcomes"
