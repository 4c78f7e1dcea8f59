from headcount.runtime.session_directories import claim_session_directory


def test_only_headcounts_finished_sessions_are_removed(tmp_path):
    foreign, finished, running, latest = directories = [tmp_path / f"session_2027-01-0{day}" for day in range(1, 5)]
    for directory in directories:
        (directory / "logs").mkdir(parents=True)
    with claim_session_directory(running):
        with claim_session_directory(finished):
            pass
        with claim_session_directory(latest):
            assert sorted(tmp_path.iterdir()) == [foreign, running, latest]
    assert (latest / "logs").exists()
