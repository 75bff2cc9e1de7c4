"""A language model's folder on plain ONNX Runtime."""

from afe.api.inspection.decoding import OrtDecoder as OrtDecoder
from afe.api.inspection.decoding import open_session as open_session
