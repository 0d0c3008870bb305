import enum
from collections.abc import Callable, Mapping, Sequence

from engine.ir.dtypes import Array

class DType(enum.Enum):
    float32 = 0

class Widths:
    def choose(self, threads: int, size: int, runs: int, /) -> int: ...
    def learn(self, threads: int, size: int, width: int, seconds: float, /) -> None: ...

class RowUse(enum.Enum):
    Apart = 0
    Follows = 1
    Leads = 2

class Unary(enum.Enum):
    Abs = 1
    Relu = 12

class Screen(enum.Enum):
    nothing = 0

class BadData(Exception): ...
class OverLimit(Exception): ...
class Cancelled(Exception): ...

class InstructionSet:
    name: str
    base: str
    fault: str

class ProductKernel:
    number: int
    isa: str
    format: str
    rows: DType
    reads_windows: bool
    attends: bool
    def packed_bytes(self, depth: int, columns: int, /) -> int: ...
    def pack(self, matrix: Array, panels: Array, /) -> None: ...
    def time(self) -> float: ...
    def time_convolution(self, depth: int, /) -> float: ...

def supported_isas() -> list[str]: ...
def instruction_sets() -> list[InstructionSet]: ...
def product_kernels() -> list[ProductKernel]: ...

class Control:
    max_bytes: int
    overflowed_layer: str | None
    def cancel(self) -> None: ...

class Shortcut:
    def add_input(
        self, name: str, numpy_dtype: object, dtype: DType, shape: Sequence[int] | None, position: int
    ) -> None: ...
    def add_output(
        self, name: str | None, numpy_dtype: object, position: int, screen: Screen, first_column: bool
    ) -> None: ...
    def run(self, feed: object, control: Control | None) -> dict[str, Array] | None: ...

class Program:
    def __init__(self, slot_count: int, isa: str, threads: int) -> None: ...
    def add_constant(self, slot: int, dtype: DType, array: Array, /) -> None: ...
    def add_input(self, slot: int, dtype: DType, is_cache: bool = False, /) -> None: ...
    def add_output(self, slot: int, /) -> None: ...
    def set_row_uses(self, uses: Sequence[RowUse], /) -> None: ...
    def run_packed(
        self, lanes: Sequence[Sequence[Sequence[Array]]], on_one_thread: bool, control: Control, /
    ) -> list[list[Array]]: ...
    def add_step(
        self,
        layer: str,
        op: str,
        inputs: Sequence[int],
        outputs: Sequence[int],
        releases: Sequence[int],
        dtype: DType,
        integers: Mapping[str, Sequence[int]],
        numbers: Mapping[str, float],
        /,
    ) -> None: ...
    def group_last_steps(self, count: int, op: str, /) -> None: ...
    def add_body_to_last_step(self, body: Program, /) -> None: ...
    def shortcut(self) -> Shortcut: ...
    def run(
        self,
        inputs: Sequence[Array],
        control: Control,
        observer: Callable[[str, float, list[Array]], None] | None = None,
    ) -> list[Array]: ...
