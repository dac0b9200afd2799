import onnx
import pytest
import torch
from torch import nn

from ortdata.cli._main import main
from tests.exported.torch_oracle import export


@pytest.mark.parametrize("halvings", [4, 6])
@pytest.mark.parametrize("halve", [lambda: nn.MaxPool2d(2), lambda: nn.Conv2d(2, 2, 2, 2)])
def test_inspect_reports_no_obstacle_of_a_size_that_it_made_up(halve, halvings, tmp_path, capsys):
    torch.manual_seed(0)
    blur = nn.Conv2d(3, 3, 3, groups=3, bias=False)
    taps = torch.tensor([1.0, 2, 1])
    blur.weight.data[:] = taps.outer(taps) / 16
    layers = blur, nn.Conv2d(3, 2, 1), *(halve() for _ in range(halvings)), nn.Sigmoid()
    model = export(nn.Sequential(*layers), torch.zeros(2, 3, 80, 80), "torchscript", (0, 2, 3))
    onnx.save(model, tmp_path / "m.onnx")
    main(["inspect", str(tmp_path / "m.onnx")])
    report = capsys.readouterr().out
    assert "Nothing would stop training" in report
    assert "0.weight is fixed: it is a symmetric filter" in report
