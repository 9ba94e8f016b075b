"""The benchmark's conversion case converts all of its input files."""

import argparse

from tools.benchmark import conversion


def test_both_conversion_cases_convert_every_residue(capsys):
    parser = argparse.ArgumentParser()
    conversion.add_arguments(parser)
    rates = conversion.compare_conversion_rates(
        parser.parse_args([], argparse.Namespace(passes=1, seconds=0))
    )
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[-2:]]
    assert list(rates) == ["graphrecord", "graphrecord+write"]
    assert rows == [[name, str(32 + 29 + 16)] for name in rates]
