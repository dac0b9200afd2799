"""Estimators that fine-tune a published model, from raw data to a folder that deploys."""

from ortdata._pretrained.base import PretrainedEstimator, save_with_notes
from ortdata._pretrained.chat import OrtChatModel
from ortdata._pretrained.image_classifier import OrtImageClassifier
from ortdata._pretrained.job import RowError
from ortdata._pretrained.text_classifier import OrtTextClassifier
from ortdata._pretrained.text_embedder import OrtTextEmbedder
