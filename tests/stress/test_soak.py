import attrs
import pytest

import ifrt_py as ifrt
from stress import soak
from stress.books import Books


@pytest.mark.long
@pytest.mark.slow
def test_a_short_soak_loses_nothing(python):
    output = python("from stress import soak; soak.main(['--seconds=10', '--seed=1'])", timeout=400)
    assert output.endswith("nothing was lost, misdelivered or hung\n")


def test_the_books_notice_lost_repeated_and_misdelivered_records():
    books = Books()

    def record():
        number, options = books.open()
        own = (options.launch_id, options.custom_options)
        return ifrt.ExecutionRecord(number, number, "f", *own, 0, 0, 0, 0)

    good, lost, failed, mixed = (record() for _ in range(4))
    others = ifrt.CustomOptions({**mixed.custom_options, "number": good.id})
    bad = [good, attrs.evolve(failed, error="no"), attrs.evolve(mixed, custom_options=others)]
    books([good, *bad])
    assert (books.wrong, list(books.owed)) == (bad, [lost.key])


def test_growth_tells_a_leak_from_a_spike():
    usages = [soak.Usage(300 + 20 * n, 9000 if n == 9 else 100, 8, 7) for n in range(10)]
    assert soak.growth(usages) == (60, 0, 0, 0)
