from itertools import pairwise

import pytest

from rayspec.tools.evaluation import report


@pytest.mark.parametrize("speeds", [(21.7, 241.3), (81, 84), (45, 130), (3, 2500)])
def test_the_plot_labels_its_speeds_without_overlap(speeds, tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(report, "save_plot", lambda figure, *_: figures.append(figure))
    rate = {"all": {"passed": 1, "problems": 4, "low": 0.1, "high": 0.6}}
    rows = [{"variant": "speculative", "kind": "exact", "pass_at_1": rate, "throughput": speed} for speed in speeds]
    report.plot(rows, tmp_path / "plot.png")

    figures[0].draw_without_rendering()
    axes = figures[0].axes[0]
    low, high = axes.get_xlim()
    labels = [each for each in axes.get_xticklabels(which="both") if low <= each.get_position()[0] <= high]
    spans = sorted(tuple(each.get_window_extent().intervalx) for each in labels if each.get_text())
    assert len(spans) >= 2
    assert all(left[1] < right[0] for left, right in pairwise(spans))
