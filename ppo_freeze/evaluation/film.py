"""Filming one episode of a policy, beside the policy that its run started from."""

from pathlib import Path

from ppo_freeze.config.commands import Filming
from ppo_freeze.errors import UsageError
from ppo_freeze.evaluation.playback import Playback
from ppo_freeze.evaluation.poses import PoseRecorder
from ppo_freeze.evaluation.video import CODECS, check_encoder, video, working_gl
from ppo_freeze.evaluation.viewer import viewer
from ppo_freeze.store.files import check_destination, write_whole


class Film:
    """A video that is yet to be made. Making one checks what it needs of this computer."""

    def __init__(self, options: Filming) -> None:
        self.path, self._options = Path(options.video or "").expanduser(), options
        self._suffix, self._gl = self.path.suffix.lower(), None
        if self._suffix not in (*CODECS, ".html"):
            raise UsageError(
                f"`video`: expected a name that ends in .mp4, .gif or .html, got {self.path}"
            )
        check_destination(self.path, "video")
        if self._suffix != ".html":
            check_encoder(self._suffix)
            self._gl = working_gl()

    def shoot(self, playback: Playback, stochastic: bool) -> str:
        """Writes the file. Returns what it shows, in words."""
        seed = playback.options.seed
        record = PoseRecorder(
            playback.simulation, playback.env, playback.networks, seed, stochastic
        )
        compared, origin = playback.beside_its_base("video")
        clips = {}
        for label, weights in compared.items():
            clips[label] = record(*weights, self._options.video_seconds)
        if self._gl:
            width, height = map(int, self._options.video_size.split("x"))
            content = video(record.model, clips, (width, height), self._suffix, self._gl)
        else:
            content = viewer(record.model, clips)
        write_whole(self.path, content)
        seconds = max((len(clip.poses) - 1) * clip.interval for clip in clips.values())
        panels = f"the base ({origin}) and the fine-tuned policy" if origin else "the policy alone"
        return f"{seconds:.3g} s of {panels}"
