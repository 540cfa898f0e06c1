"""A small quadruped with torque motors, its TOML file, and the same robot in plain C MuJoCo."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import tomli_w
from mujoco import mjx

CORNERS = {"fl": (0.15, 0.1), "fr": (0.15, -0.1), "rl": (-0.15, 0.1), "rr": (-0.15, -0.1)}
LEG = """
<body name="{name}_leg" pos="{x} {y} 0">
  <joint name="{name}_hip" axis="0 1 0" range="-1 1"/>
  <geom type="capsule" fromto="0 0 0 0 0 -0.15" size="0.01" mass="0.2"/>
  <geom name="{name}_foot" pos="0 0 -0.2" size="0.02" mass="0.05"/>
</body>"""
MOTORS = "".join(f'<motor name="{x}" joint="{x}_hip" gear="2" ctrlrange="-2 2"/>' for x in CORNERS)
FLOOR = '<geom name="floor" type="plane" size="0 0 1"/>'

# Not the model's order, and no two joints alike.
NAMES = ["rr_hip", "fl_hip", "rl_hip", "fr_hip"]
HOME, KP, KD = np.array([[0.1, -0.1, 0.12, -0.12], [20, 24, 28, 32], [0.2, 0.3, 0.4, 0.5]])
JOINTS = {"names": NAMES, "home": HOME.tolist(), "kp": KP.tolist(), "kd": KD.tolist()}


def xml(actuators=MOTORS, ground=FLOOR, extra=""):
    legs = "".join(LEG.format(name=name, x=x, y=y) for name, (x, y) in CORNERS.items())
    return f"""
    <mujoco>
      <compiler angle="radian"/>
      <option timestep="0.005"/>
      <default><joint armature="0.01"/></default>
      <worldbody>{ground}
        <body name="trunk" pos="0 0 0.5">
          <freejoint/><geom type="box" size="0.18 0.08 0.03" mass="3"/>{legs}
        </body>
      </worldbody>
      <actuator>{actuators}</actuator>{extra}
    </mujoco>"""


def write(folder, mjcf=None, **table):
    """Writes the model and a file that names it, and returns that file's path."""
    (folder / "walker.xml").write_text(mjcf or xml())
    path = folder / "walker.toml"
    path.write_text(tomli_w.dumps({"model": "walker.xml", "joints": JOINTS} | table))
    return str(path)


class Plain:
    """The unchanged model, driven as a deploy script drives it."""

    def __init__(self, qpos, qvel):
        self.model = mujoco.MjModel.from_xml_string(xml())
        self.data = mujoco.MjData(self.model)
        self.data.qpos, self.data.qvel = qpos, qvel
        self.motors = [self.model.actuator(name.removesuffix("_hip")).id for name in NAMES]

    def joints(self, field):
        return np.array([getattr(self.data.joint(name), field)[0] for name in NAMES])

    def step(self, action, strength=1.0):
        for _ in range(4):
            torque = KP * (HOME + 0.25 * action - self.joints("qpos")) - KD * self.joints("qvel")
            self.data.ctrl[self.motors] = strength * np.clip(torque / 2, -2, 2)
            mujoco.mj_step(self.model, self.data)

    def readings(self):
        mujoco.mj_forward(self.model, self.data)
        velocity = np.zeros(6)
        mujoco.mj_objectVelocity(self.model, self.data, mujoco.mjtObj.mjOBJ_XBODY, 1, velocity, 1)
        return {
            "angular_velocity": velocity[:3],
            "linear_velocity": velocity[3:],
            "gravity": self.data.body("trunk").xmat.reshape(3, 3).T @ [0, 0, -1],
            "joint_positions": self.joints("qpos") - HOME,
            "joint_velocities": self.joints("qvel"),
            "height": self.data.qpos[2:3].copy(),
        }

    def lagging(self):
        """Returns what the last physics step computed at its start."""
        if not self.data.time:
            mujoco.mj_kinematics(self.model, self.data)
        feet = np.array([self.data.geom(f"{name}_foot").xpos for name in CORNERS])
        return {"feet": feet, "torques": self.data.qfrc_actuator[6:].copy()}


def tumbled(env, monkeypatch, actions):
    """Returns the env's states under these actions, with a cheap motion in place of the physics."""

    def tumble(model, data):
        qpos = data.qpos + 0.01 * jnp.sin(3 * data.time + jnp.arange(model.nq)).at[2].set(0)
        qpos = qpos.at[3:7].divide(jnp.linalg.norm(qpos[3:7]))
        qvel = 3 * jnp.cos(20 * data.time + jnp.arange(model.nv))
        return data.replace(qpos=qpos, qvel=qvel, time=data.time + 0.005)

    monkeypatch.setattr(mjx, "step", tumble)
    states, step = [jax.jit(env.reset)(jax.random.PRNGKey(0))], jax.jit(env.step)
    for action in actions:
        states.append(step(states[-1], jnp.float32(action)))
    return jax.device_get(states)
