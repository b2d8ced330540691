"""The outside libraries that backends use, found without importing them."""

from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Library:
    module: str
    install: str  # the command
    distribution: str = ""
    release: str = ""  # of the distribution; we call below its stable interface
    files: tuple[str, ...] = ()  # that tell the right package from another of its name

    def why_unusable(self) -> str | None:
        if problem := self._problem():
            return f"needs {self.module}, {problem}: {self.install}"
        return None

    def _problem(self) -> str | None:
        spec = find_spec(self.module)
        if spec is None or spec.origin is None:
            return "which is not installed"
        if not all(Path(spec.origin).parent.joinpath(file).exists() for file in self.files):
            return "and the one installed is another package or version"
        if self.distribution:
            found = next((d.version for d in metadata.distributions(name=self.distribution)), "")
            if not f"{found}.".startswith(f"{self.release}."):
                return f"release {self.release}, and {found or 'an unknown one'} is installed"
        return None


FLASHINFER = Library(
    module="flashinfer",
    install="pip install 'flashinfer-python==0.6.18.*'",
    distribution="flashinfer-python",
    release="0.6.18",
)
TRITON_KERNELS = Library(
    module="triton_kernels",
    install=(
        "pip install 'git+https://github.com/triton-lang/triton@v3.6.0"
        "#subdirectory=python/triton_kernels'"
    ),
    files=("matmul_ogs.py", "tensor_details/ragged_tensor.py"),
)
