from tests.engine.models import Model, normal, weights


def cnn():
    """A stem, one residual block and a head, as ResNet has them."""
    model = Model()

    def conv(x, channels, name, **window):
        filters = normal(16, channels, 3, 3, seed=len(model.nodes), scale=(9 * channels) ** -0.5)
        return model.Conv(x, filters, normal(16, scale=0.1), pads=[1] * 4, name=name, **window)

    x = model.Relu(conv(model.input("image", ["batch", 3, 16, 16]), 3, "stem", strides=[2, 2]))
    x = model.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    inner = model.Relu(conv(x, 16, "inner"), name="inner/relu")
    x = model.Relu(model.Add(conv(inner, 16, "outer"), x, name="skip"))
    x = model.Relu(model.Gemm(model.Flatten(model.GlobalAveragePool(x)), weights(16, 16), normal(16)))
    return model.build(model.Gemm(x, weights(16, 4), normal(4)))


def image(batch, seed=0):
    return {"image": normal(batch, 3, 16, 16, seed=seed)}


def in_every_way(network, feed):
    """The results of a plain run, of the one that is recorded, of a replay, and of one layer by layer."""
    return [network.execute(feed, profile=profile) for profile in (False, False, False, True)]
