"""BatchNorm whose running statistics are parameters, so that they travel inside the update.

There they are clipped and noised with the weights. No gradient reaches them: a client's forward
passes move them, as they move the usual buffers.
"""

from torch import Tensor, nn
from torch.nn import functional

from fedpriv.models.frozen import for_training

_STATISTICS = ("running_mean", "running_var")


class _Travelling(nn.modules.batchnorm._BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, variance = (getattr(self, name).data for name in _STATISTICS)
        momentum = self.momentum
        if not self.training:
            # Noise or a server's momentum can push a variance below zero.
            variance = variance.abs()
        elif momentum is None:
            momentum = 1 / float(self.get_buffer("num_batches_tracked").add_(1))
        return functional.batch_norm(
            input, mean, variance, self.weight, self.bias, self.training, momentum or 0.0, self.eps
        )


class BatchNorm1d(_Travelling, nn.BatchNorm1d):
    pass


class BatchNorm2d(_Travelling, nn.BatchNorm2d):
    pass


class BatchNorm3d(_Travelling, nn.BatchNorm3d):
    pass


_TRAVELLING: dict[type[nn.Module], type[nn.Module]] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
}


def is_travelling(layer: nn.Module) -> bool:
    return isinstance(layer, _Travelling)


def mend_variances(module: nn.Module) -> None:
    """Makes the stored weights fit for torch's own layer, which gives NaN below zero."""
    for layer in filter(is_travelling, module.modules()):
        layer.get_parameter("running_var").data.abs_()


def statistics_in(module: nn.Module) -> set[int]:
    """Returns the `id` of each parameter that is a statistic."""
    layers = filter(is_travelling, module.modules())
    return {id(layer.get_parameter(name)) for layer in layers for name in _STATISTICS}


def let_statistics_travel(module: nn.Module) -> None:
    """Changes torch's own BatchNorm layers in place, unless they are frozen. Their keys stay."""
    for layer in for_training(module).modules():
        if type(layer) in _TRAVELLING and layer.training and layer.track_running_stats:
            layer.__class__ = _TRAVELLING[type(layer)]
            for name in _STATISTICS:
                setattr(layer, name, nn.Parameter(layer.get_buffer(name)))
    module.eval()
