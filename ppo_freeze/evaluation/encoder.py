from ppo_freeze.evaluation.video import CODECS as CODECS
from ppo_freeze.evaluation.video import check_encoder as check_encoder
