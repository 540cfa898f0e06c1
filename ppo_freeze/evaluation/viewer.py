"""Clips in Brax's interactive viewer, side by side in one page. It loads its scripts from CDNs."""

import html
import json
from collections.abc import Mapping
from typing import Any

import mujoco

from ppo_freeze.console import amount
from ppo_freeze.errors import warn
from ppo_freeze.evaluation.poses import Clip, placed

_SHAPES = {0: "Plane", 2: "Sphere", 3: "Capsule", 5: "Cylinder", 6: "Box", 7: "Mesh"}  # by mjtGeom
_HIDDEN_GROUP = 3  # from which on MuJoCo doesn't draw a geom either
_STYLE = """
body { display: flex; gap: 4px; height: 100vh; margin: 0; font: 16px system-ui, sans-serif }
section { display: flex; flex: 1; flex-direction: column; min-width: 0 }
p { margin: .5em } iframe { flex: 1; border: 0 }
"""


def viewer(model: mujoco.MjModel, clips: Mapping[str, Clip]) -> bytes:
    """Returns the page's content."""
    from brax.io.html import render_from_json  # slow to load, and most evaluations film nothing

    geoms = _geoms(model)
    panels = []
    for label, clip in clips.items():
        # Brax's own encoder takes only its own systems, and this is the same for any model.
        states = [
            {"pos": data.xpos[1:].round(4).tolist(), "rot": data.xquat[1:].round(4).tolist()}
            for data in placed(model, clip)
        ]
        system = {"opt": {"timestep": clip.interval}, "geoms": geoms, "states": {"x": states}}
        inner = render_from_json(json.dumps(system), "100vh", colab=False, base_url=None)
        seconds = f"{(len(states) - 1) * clip.interval:.1f} s"
        if clip.ended:
            seconds += ", when it ended"
        panels.append(
            f"<section><p><b>{html.escape(label)}</b>: return {amount(clip.returns[-1])} after "
            f'{seconds}</p><iframe srcdoc="{html.escape(inner)}"></iframe></section>'
        )
    head = f'<meta charset="utf-8"><title>ppo-freeze eval</title><style>{_STYLE}</style>'
    return f"<!DOCTYPE html>\n<head>{head}</head>\n<body>{''.join(panels)}</body>\n".encode()


def _geoms(model: mujoco.MjModel) -> dict[str, list[dict[str, Any]]]:
    """Returns the geoms of each body, as the viewer takes them."""
    bodies: dict[str, list[dict[str, Any]]] = {}
    shown = [x for x in map(model.geom, range(model.ngeom)) if x.group[0] < _HIDDEN_GROUP]
    drawable = [geom for geom in shown if geom.type[0] in _SHAPES]
    if len(drawable) < len(shown):
        warn("`video`: Brax's viewer leaves out ellipsoids and height fields; an .mp4 has them")
    for geom in drawable:
        body = int(geom.bodyid[0])
        material = geom.matid[0]
        entry = {
            "name": _SHAPES[geom.type[0]],
            "link_idx": body - 1,
            "pos": geom.pos.tolist(),
            "rot": geom.quat.tolist(),
            "rgba": (geom.rgba if material < 0 else model.mat_rgba[material]).tolist(),
            "size": geom.size.tolist(),
        }
        if entry["name"] == "Plane" and geom.size[:2].min() >= 10:
            entry["size"] = [0, 0, 0]  # a chequered floor without an edge, which shows the speed
        if entry["name"] == "Mesh":
            mesh = geom.dataid[0]
            vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
            faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
            entry |= {"vert": vertices.tolist(), "face": faces.tolist()}
        bodies.setdefault(model.body(body).name or f"body{body}", []).append(entry)
    return bodies
