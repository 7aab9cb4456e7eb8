import pytest

from benchmarks.long_run import MOST_READS, measure, store_run


@pytest.mark.heavy
def test_a_long_run_in_s3_opens_and_resumes_with_few_reads(s3, tmp_path):
    reads = [figure.ours for figure in measure(s3, *store_run(s3, tmp_path, commits=600, killed=False))]
    assert len(reads) == 6 and all(0 < each < MOST_READS for each in reads), reads
