"""Exports torch modules, and compares a trainer's gradients with autograd's."""

import io
import warnings

import numpy as np
import onnx
import torch

from ortdata import Trainer

EXPORTERS = ["torchscript", "dynamo"]


def with_distinct_weights(module, seed=0):
    """No two elements are equal, so each can be found however an exporter lays it out."""
    parameters = list(module.parameters())
    flat = torch.nn.utils.parameters_to_vector(parameters).detach().numpy()
    flat = flat + np.random.RandomState(seed).normal(0, 0.05, flat.shape)
    order = flat.argsort()
    flat[order] += np.linspace(0, 1e-6 * len(flat), len(flat)) - 5e-7 * len(flat)
    for parameter, values in zip(parameters, np.split(flat, _ends(parameters)), strict=False):
        parameter.data.copy_(torch.from_numpy(values).reshape(parameter.shape))
    return module


def export(module, example, exporter, free=(0,), fold=True, **for_dynamo):
    """The file as the exporter writes it, in the module's mode, with the `free` axes dynamic."""
    names = {axis: f"axis{axis}" for axis in free}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if exporter == "dynamo":
            dynamic = (dict.fromkeys(free, torch.export.Dim.DYNAMIC),) if free else None
            for_dynamo.setdefault("optimize", fold)
            program = torch.onnx.export(
                module, (example,), dynamo=True, dynamic_shapes=dynamic, verbose=False, **for_dynamo
            )
            return program.model_proto
        file = io.BytesIO()
        torch.onnx.export(
            module,
            (example,),
            file,
            dynamo=False,
            do_constant_folding=fold,
            input_names=["X"],
            dynamic_axes={"X": names},
            training=torch.onnx.TrainingMode.PRESERVE,
        )
    return onnx.load_from_string(file.getvalue())


def assert_gradients_match(module, model, inputs, **options):
    """Under a squared error, to 1e-3 of each gradient's largest value, for each input in turn."""
    trainer = Trainer(model, threads=1, **options)
    weights, parameters = trainer.get_parameters(), list(module.parameters())
    values = torch.nn.utils.parameters_to_vector(parameters).detach().numpy()
    order = values.argsort()
    for X in inputs:
        output = module(X)
        y = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        loss = torch.nn.functional.mse_loss(output, y)
        wanted = torch.cat([g.reshape(-1) for g in torch.autograd.grad(loss, parameters)]).numpy()
        found_loss, grads = trainer.gradients(X.numpy(), y.numpy())
        np.testing.assert_allclose(found_loss, loss.item(), rtol=1e-4)
        compared = np.zeros(len(values), bool)
        for name, grad in grads.items():
            at = order[np.searchsorted(values[order], weights[name]).clip(max=len(values) - 1)]
            assert np.array_equal(values[at], weights[name]), f"{name} is not torch's parameter"
            # The floor is for gradients that are zero but for rounding, as before a BatchNorm.
            tolerance = max(1e-3 * abs(wanted[at]).max(), 1e-5 * abs(wanted).max())
            np.testing.assert_allclose(grad, wanted[at], rtol=0, atol=tolerance, err_msg=name)
            compared[at] = True
        assert compared.all(), "some of torch's parameters are not trained"


def _ends(parameters):
    return np.cumsum([parameter.numel() for parameter in parameters])
