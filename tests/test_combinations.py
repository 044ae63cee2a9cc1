from tests.combinations import draw, failures


def test_features_work_together(tmp_path):
    assert not failures([draw(seed, world=2) for seed in range(1000, 1008)], tmp_path)
