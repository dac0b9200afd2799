"""Model folders in Hugging Face's layout: finding one's ONNX file, and what lies beside it."""

from ortdata._folders.chat_template import MARKS, Chat, ChatTemplate
from ortdata._folders.folder import ADAPTER, MANIFEST, Folder, Graft
from ortdata._folders.locating import external_data, locate, located, names_folder
from ortdata._folders.saving import Configs, check_destination, writing
