import torch

backward_calls = []


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.softmax(-1))
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        return y * (dy - (dy * y).sum(-1, True))


class _Square(torch.autograd.Function):
    """Its backward uses up what its forward saved."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        ctx.note = "once"
        return x * x

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        backward_calls.append(ctx.note)
        del ctx.note
        return x.mul_(dy).mul_(2)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return dy.clone()


def softmax(x):
    return _Softmax.apply(x)


square, copy = _Square.apply, _Copy.apply


def scale_add(x, weight, residual):
    return x * weight + residual


def multiply_(x, y):
    x.mul_(y)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)

    def forward(self, x):
        return self.norm(self.linear(x))
