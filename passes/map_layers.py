"""Choose each MLA layer's mapping."""

from collections.abc import Sequence
from math import prod

from xdsl.ir import Operation

from ..dialects.mla.form import form_of
from ..dialects.tensors import dtype_of, size_of
from ..errors import MappingError
from ..targets.accelerator import Accelerator


def estimate_cycles(ops: Sequence[Operation], accelerator: Accelerator) -> float:
    """Without a search, for one group of `find_layers`: the array at half its peak, or the top memory's port."""
    top = accelerator.chain("O")[-1]
    if (form := form_of(ops)) is None:
        macs, bits = 0, 8 * size_of(ops[0].results[0]) * dtype_of(ops[0].results[0]).itemsize
    else:
        layer = form.layer()
        macs, bits = layer.macs, sum(prod(layer.shape(x)) * x.bits for x in (*layer.operands, *layer.extras))
    if bits > top.size:
        raise MappingError(f"its operands need {bits // 8:,} bytes in {accelerator.cite(top)}, of {top.size // 8:,}")
    return max(2 * macs / accelerator.units, bits / max(port.bandwidth_max for port in top.ports))
