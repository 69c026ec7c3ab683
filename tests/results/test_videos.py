import av
import numpy as np
import pytest

import wrapper


@pytest.mark.parametrize("height", [64, 720])
def test_a_video_is_bt709_and_says_so_with_its_index_at_the_front(height, tmp_path):
    wrapper.save_video(np.full((2, height, 64, 3), (32, 176, 64)) / 255, path := tmp_path / "a.mp4", fps=8)
    with av.open(path) as video:
        codec = video.streams.video[0].codec_context
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)
        shown = next(video.decode(video=0)).to_ndarray(format="rgb24", src_colorspace="ITU709")
    assert np.abs(shown.astype(int) - (32, 176, 64)).max() <= 3
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
