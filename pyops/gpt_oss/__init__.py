"""GPT-OSS built from the ops: the decoder layer that an engine imports, and a compact model. See docs/gpt-oss.md."""

from pyops._runtime.batch import PagedBatch
from pyops.gpt_oss._checkpoint import Checkpoint
from pyops.gpt_oss._config import GptOssConfig, is_original_layout
from pyops.gpt_oss._layer import GptOssLayer
from pyops.gpt_oss._model import GptOss
from pyops.gpt_oss._rope import Rope

__all__ = ["GptOss", "GptOssConfig", "GptOssLayer", "PagedBatch", "Rope"]
# For pyops' own command and integrations. They may change in any release.
__all__ += ["Checkpoint", "is_original_layout"]
