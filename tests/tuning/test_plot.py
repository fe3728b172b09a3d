import pytest

from asyncnnfw._tuning.measuring import Load
from asyncnnfw._tuning.plot import draw


@pytest.mark.parametrize("spread", [1, 1.01, 3, 1000])
def test_labels_stay_inside_the_axes(spread):
    curve = {4**k: Load(200 * 1.01**k, 0, 0.01 * spread ** (k / 6)) for k in range(7)}
    figure = draw({"/a/long/path" * 9: {"engine": curve}})
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert len(axes.texts) == len(curve)
    for label, frame in [*((text, axes.bbox) for text in axes.texts), (axes.title, figure.bbox)]:
        assert all(frame.contains(*corner) for corner in label.get_window_extent().corners())
