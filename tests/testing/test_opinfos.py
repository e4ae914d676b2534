import jax
import numpy as np

from ifrt_py.testing.op_cases import all_cases
from ifrt_py.testing.opinfos import all_opinfos, foreach_opinfos


def test_there_are_150_ops_and_3000_cases_without_the_foreach_ones():
    assert len(all_opinfos) >= 150
    assert sum(len(info.samples_for(d)) for info in all_opinfos for d in info.dtypes) >= 3000
    assert not {info.name for info in foreach_opinfos} & {info.name for info in all_opinfos}


def test_no_two_cases_share_a_name():
    tests = [case.test for case in all_cases(quick=False)]
    assert len(set(tests)) == len(tests)


def test_a_quick_run_has_one_small_case_of_every_op_and_the_large_ones_that_they_name():
    tests, infos = [case.test for case in all_cases(quick=True)], (*all_opinfos, *foreach_opinfos)
    large = [(test.name, test.sample) for test in tests if test.sample.startswith("large_")]
    assert large == [(info.name, info.quick) for info in infos if info.quick]
    assert [t.name for t in tests if (t.name, t.sample) not in large] == [i.name for i in infos]


def test_every_op_has_a_large_sample():
    infos = (*all_opinfos, *foreach_opinfos)
    assert [i.name for i in infos if not any(map(i.large_for, i.dtypes))] == []


def test_samples_are_the_same_on_every_run():
    def data():
        return [x.tobytes() for c in all_cases(True) for x in jax.tree.leaves(c.make().sample.args)]

    assert data() == data()


def test_samples_have_nan_infinities_and_empty_and_scalar_arrays():
    (add,) = (info for info in all_opinfos if info.name == "add")
    arrays = [x for sample in add.samples_for("float32") for x in sample.args]
    for has_it in (np.isnan, np.isposinf, np.isneginf, lambda x: x.size == 0, lambda x: not x.ndim):
        assert any(np.any(has_it(x)) for x in arrays)


@np.errstate(all="ignore")
def test_no_expected_value_comes_from_jax():
    for case in (planned.make() for planned in all_cases(quick=True)):
        expected = case.info.reference(*case.sample.args, **case.sample.kwargs)
        assert not any(isinstance(x, jax.Array) for x in jax.tree.leaves(expected)), case.test
