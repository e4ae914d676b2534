"""One record for each op that the suite tests: how to call it, with what, and what to expect."""

from ifrt_py.testing.opinfos.binary import binary_opinfos
from ifrt_py.testing.opinfos.control_flow import control_flow_opinfos
from ifrt_py.testing.opinfos.core import Large, Maker, OpInfo, Sample
from ifrt_py.testing.opinfos.foreach import foreach_opinfos
from ifrt_py.testing.opinfos.indexing import indexing_opinfos
from ifrt_py.testing.opinfos.linalg import linalg_opinfos
from ifrt_py.testing.opinfos.misc import misc_opinfos
from ifrt_py.testing.opinfos.reductions import reduction_opinfos
from ifrt_py.testing.opinfos.shape import shape_opinfos
from ifrt_py.testing.opinfos.unary import unary_opinfos

all_opinfos: list[OpInfo] = [
    *unary_opinfos,
    *binary_opinfos,
    *reduction_opinfos,
    *linalg_opinfos,
    *shape_opinfos,
    *indexing_opinfos,
    *control_flow_opinfos,
    *misc_opinfos,
]

__all__ = ["Large", "Maker", "OpInfo", "Sample", "all_opinfos", "foreach_opinfos"]
