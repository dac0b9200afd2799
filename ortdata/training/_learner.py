from ortdata.training._model import TrainableModel as Learner  # noqa: F401
