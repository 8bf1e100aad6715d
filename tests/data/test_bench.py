from distgan.bench import data


def test_the_scale_benchmark_runs(tmp_path):
    timings = list(data.measure_scale(tmp_path, counts=(1000,)))
    assert [timing.stage for timing in timings] == ["pack", "first batch", "first batch"]
    assert all(timing.rate > 0 and min(timing.details.values()) > 0 for timing in timings)
