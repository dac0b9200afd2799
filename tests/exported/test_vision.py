import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from ortdata import Trainer, optim
from tests.exported.torch_oracle import (
    EXPORTERS,
    assert_gradients_match,
    export,
    with_distinct_weights,
)
from tests.importer.files import run


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.residual = nn.Sequential(
            *(nn.Conv2d(6, 6, 3, padding=2, dilation=2, groups=6), nn.Hardswish()),
            *(nn.Conv2d(6, 6, 1, bias=False), nn.BatchNorm2d(6)),
        )
        self.head = nn.Sequential(
            *(nn.ConvTranspose2d(6, 4, 3, 2, 1, output_padding=1, groups=2), nn.PReLU(4)),
            # With count_include_pad, onnxruntime 1.19 would count what ceil_mode adds.
            nn.AvgPool2d(3, 2, ceil_mode=True, count_include_pad=False),
            *(nn.Conv2d(4, 5, 2, 2), nn.SiLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 3)),
        )

    def forward(self, images):
        x = self.stem(images)
        return self.head(x + self.residual(x))


class UNet(nn.Module):
    """Each of its three ways up doubles the size differently."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(self.block(before, 4) for before in (2, 4, 4))
        self.bottom = nn.Conv2d(4, 4, 3, padding=1)
        self.enlarge = nn.ModuleList(
            [
                nn.ConvTranspose2d(4, 4, 2, 2),
                nn.Upsample(scale_factor=2, mode="bilinear"),
                nn.Upsample(scale_factor=2),
            ]
        )
        self.up = nn.ModuleList(nn.Conv2d(8, 4, 3, padding=1) for _ in range(3))
        self.last = nn.Sequential(nn.InstanceNorm2d(4, affine=True), nn.Conv2d(4, 2, 1))

    @staticmethod
    def block(before, after):
        convolution = nn.Conv2d(before, after, 3, padding=1, padding_mode="reflect")
        return nn.Sequential(convolution, nn.GroupNorm(2, after), nn.LeakyReLU())

    def forward(self, x):
        skipped = []
        for block in self.down:
            skipped.append(block(x))
            x = functional.max_pool2d(skipped[-1], 2)
        x = self.bottom(x)
        for enlarge, merge in zip(self.enlarge, self.up, strict=True):
            x = functional.elu(merge(torch.cat([enlarge(x), skipped.pop()], 1)))
        return self.last(x)


class BasicBlock(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(after), nn.BatchNorm2d(after)
        self.downsample = nn.Identity()
        if stride > 1:
            shortcut = nn.Conv2d(before, after, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(after))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """With published weights, under their published names."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(BasicBlock(before, after), BasicBlock(after, after))
            for before, after in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.fc = nn.Linear(512, 1000)
        path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        self.load_state_dict(load_file(path))

    def forward(self, images):
        x = functional.max_pool2d(self.bn1(self.conv1(images)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


def export_with_batch_norms(module, example, exporter, free=(0,)):
    """The dynamo exporter writes them in inference mode alone, and its optimizer folds them."""
    module(example)
    module.train(exporter == "torchscript")
    return export(module, example, exporter, free, optimize=False)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_cnn_with_residual_depthwise_and_transposed_convolutions(exporter):
    module = with_distinct_weights(Cnn())
    model = export_with_batch_norms(module, torch.randn(4, 3, 12, 12), exporter, free=(0, 2, 3))
    shapes = [(9, 3, 12, 12), (2, 3, 13, 10), (3, 3, 9, 16)]
    assert_gradients_match(module, model, map(torch.randn, shapes))


def test_trained_cnn_is_exported_with_the_statistics_that_torch_gathers():
    module, images, y = Cnn(), torch.randn(3, 8, 3, 12, 12), torch.arange(8) % 3
    trainer = Trainer(export(module, images[0], "torchscript"), "cross_entropy", optim.SGD(0.1))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for X in images:
        trainer.step(X.numpy(), y.numpy())
        optimizer.zero_grad()
        functional.cross_entropy(module(X), y).backward()
        optimizer.step()
    X = torch.randn(5, 3, 12, 12)
    (found,) = run(trainer.to_onnx(), X.numpy())
    np.testing.assert_allclose(found, module.eval()(X).detach(), atol=1e-5)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_u_net(exporter):
    module = with_distinct_weights(UNet().eval())
    model = export(module, torch.randn(2, 2, 16, 24), exporter, free=(0, 2, 3))
    shapes = [(3, 2, 16, 16), (1, 2, 8, 24), (2, 2, 24, 16)]
    assert_gradients_match(module, model, map(torch.randn, shapes))


@pytest.mark.slow
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_resnet_18(exporter):
    module, X, y = ResNet18(), torch.randn(4, 3, 64, 64), torch.tensor([3, 999, 0, 3])
    trainer = Trainer(export_with_batch_norms(module, X[:2], exporter), "cross_entropy", threads=1)
    loss = functional.cross_entropy(module(X), y)
    loss.backward()
    found_loss, grads = trainer.gradients(X.numpy(), y.numpy())
    np.testing.assert_allclose(found_loss, loss.item(), rtol=1e-4)
    assert set(grads) == set(dict(module.named_parameters()))
    for name, weight in module.named_parameters():
        wanted = weight.grad.numpy()
        assert abs(grads[name] - wanted).max() < 1e-3 * abs(wanted).max(), name
