"""Estimators that fine-tune a published model, from raw data to a folder that deploys."""

from ortdata.estimators._pretrained.base import PretrainedEstimator, save_with_notes
from ortdata.estimators._pretrained.chat import OrtChatModel
from ortdata.estimators._pretrained.image_classifier import OrtImageClassifier
from ortdata.estimators._pretrained.job import RowError
from ortdata.estimators._pretrained.text_classifier import OrtTextClassifier
from ortdata.estimators._pretrained.text_embedder import OrtTextEmbedder
