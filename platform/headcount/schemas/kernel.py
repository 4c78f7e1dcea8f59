"""Settings of the Gaussian kernel that converts head positions to a density map."""

from typing import Literal, Self

from pydantic import Field, model_validator

from headcount.schemas.validation import StrictModel

KernelName = Literal["adaptive", "fixed", "perspective"]


class KernelConfig(StrictModel):
    kernel: KernelName = "adaptive"
    sigma: float | None = Field(default=None, gt=0, le=1e6, description="The fixed kernel's sigma, in pixels.")
    k: int = Field(default=3, ge=1, description="The number of nearest neighbors for the adaptive kernel.")
    beta: float = Field(default=0.3, gt=0, le=1e3, description="Adaptive sigma divided by the mean neighbor distance.")
    stride: int = Field(default=4, ge=1, description="The side of a cell, in pixels.")

    @model_validator(mode="after")
    def _validate_sigma(self) -> Self:
        if self.kernel == "fixed" and self.sigma is None:
            raise ValueError("the fixed kernel needs sigma")
        if self.kernel != "fixed" and self.sigma is not None:
            raise ValueError(f"sigma applies only to the fixed kernel, but the kernel is {self.kernel!r}")
        return self
