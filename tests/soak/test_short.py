from tests.soak.soak import soak


def test_a_short_soak(tiny_llama, tmp_path):
    soak(tiny_llama, tmp_path, seed=0, num_requests=600, disasters=["kill"], seconds=240)
