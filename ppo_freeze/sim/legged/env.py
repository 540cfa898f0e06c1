"""The env itself: `reset` and `step` for one robot."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from brax.envs.base import Env, State
from mujoco import mjx

from ppo_freeze.errors import UsageError
from ppo_freeze.sim.fused.opaque import engines_are_opaque
from ppo_freeze.sim.legged import randomization
from ppo_freeze.sim.legged.actions import Actions
from ppo_freeze.sim.legged.description import Description
from ppo_freeze.sim.legged.files import naming, read_robot
from ppo_freeze.sim.legged.observation import CLOCKS, Observer
from ppo_freeze.sim.legged.on_mjx import on_mjx
from ppo_freeze.sim.legged.readings import TOUCHING, Feet, Readings, Sensors, Terms, feet_of, read
from ppo_freeze.sim.legged.rewards import Reward, Step, turn_error, velocity_error
from ppo_freeze.sim.legged.robot import Robot, build_robot, check_stable
from ppo_freeze.sim.legged.starts import must_start_again, starting_poses
from ppo_freeze.sim.shifts.applied import randomized

_ERRORS = {"velocity_error_per_step": velocity_error, "turn_error_per_step": turn_error}
_COMMAND = np.s_[9:12]  # in the critic's observation, after three other `Readings`
# The critic sees how far the sum of these entries of each field is from the unshifted model's.
_SHIFTED_FIELDS = {
    "body_mass": np.s_[...],
    "geom_friction": np.s_[:, 0],
    "actuator_gainprm": np.s_[:, 0],
}


def make(file: str, /, backend: str = "mjx", **overrides: Any) -> Env:
    """Returns the env of a TOML file or a deploy config. `overrides` replace its keys."""
    if backend != "mjx":
        raise UsageError(f"`backend`: a legged robot runs on mjx alone, not {backend}")
    opened = read_robot(file, overrides)
    description = opened.description
    with naming(file):
        robot = build_robot(opened.model, description)
        ranges = randomization.ranges_of(description.randomization, robot)
        return randomized(LeggedRobot(robot, description, opened.functions), ranges)


class LeggedRobot(Env):
    """A robot on its scene's ground, which is told a velocity to follow.

    Attributes:
        mj_model: MuJoCo's form of the model that is stepped, without any shift.
        added_armature: the part of its armature that stands for damping, which a shift keeps.
        needs_c_mujoco: why no other engine can step it, or else nothing.
        dt: the seconds of one action.
        observer: what lays out the policy's observation.
        mean_speed: that its commands ask for, in m/s.
        facts: what was made of the files, for a run to print.
        settings: each key's value, by which a resumed run can tell that the file was edited.
    """

    def __init__(
        self, robot: Robot, description: Description, functions: Mapping[str, str]
    ) -> None:
        randomization.check_pushes(description)
        self._robot, self._description = robot, description
        self._actions = Actions(description.joints, robot)
        self._sensors = Sensors(robot, description, functions)
        self.observer = Observer(description, self._sensors.sizes)
        self.has_history = self.observer.length > 1 and not self.observer.starts_empty
        self.mean_speed = randomization.mean_speed(description.commands)
        has_clock = any(name in CLOCKS for name in self.observer.names)
        self._reward = Reward(description, robot, self._sensors, has_clock)
        self._poses = starting_poses(robot, description)
        self.mj_model = robot.model
        self.added_armature = robot.added_armature
        self.dt = robot.dt
        self._check_standing()
        check_stable(robot.model, self._poses[0][0], robot.targets)
        self._mjx_model, self._without_contacts, self.needs_c_mujoco = on_mjx(robot.model)
        meshes = "spheres" if robot.has_spheres else "model"
        self.settings = description.settings() | {"physics.meshes": meshes}
        self.facts = {
            "robot": f"{self.action_size} joints, {1 / self.dt:.4g} actions a second, "
            f"trunk {robot.model.body(robot.trunk).name}, feet {', '.join(robot.feet)}",
            "model changed": "; ".join(robot.changes) or "not at all",
            "observation": self.observer.layout,
        }
        if robot.ground.level is None:
            self.facts["ground"] = f"uneven, of {len(robot.ground.geoms)} geoms"
        if any(isinstance(joint, int) for joint in description.joints.names):
            self.facts["joints"] = ", ".join(robot.names)  # which rests on the actuators' order

    @property
    def action_size(self) -> int:
        return len(self._robot.qpos)

    @property
    def observation_size(self) -> dict[str, int]:
        obs = jax.eval_shape(self.reset, jax.random.PRNGKey(0)).obs
        return {key: x.size for key, x in obs.items()}

    @property
    def robot(self) -> Robot:
        return self._robot

    @property
    def backend(self) -> str:
        return "mjx"

    def reset(self, rng: jax.Array) -> State:
        robot, description = self._robot, self._description
        rng, pose_key, speed_key, command_key, noise_key = jax.random.split(rng, 5)
        qpos, feet = self._drawn_pose(pose_key)
        speed = description.start.velocity * jax.random.uniform(speed_key, (2,), minval=-1)
        data = mjx.make_data(self._without_contacts or self.mj_model, impl="jax").replace(qpos=qpos)
        data = self._pushed(data, speed)
        info = {
            "rng": rng,
            "elapsed": jnp.zeros((), jnp.int32),
            "command": randomization.draw_command(description.commands, command_key),
            "last_action": jnp.zeros(self.action_size),
            "feet": feet,
            "air_time": jnp.zeros(len(robot.feet)),
        }
        if description.joints.action_filter:
            info["filtered_action"] = info["last_action"]
        now, terms = self._read(data, info)
        info["frames"] = self.observer.first_frames(self.observer.frame(terms, noise_key))
        zero = jnp.zeros(())
        names = [*_ERRORS, "falls", *(f"reward/{name}" for name in self._reward.weights)]
        return State(data, self._observe(now, info), zero, zero, dict.fromkeys(names, zero), info)

    def step(self, state: State, action: jax.Array) -> State:
        robot, description = self._robot, self._description
        before = state.info
        rng, push_key, command_key, noise_key = jax.random.split(before["rng"], 4)
        action = self._actions.clipped(action)
        filtered = self._actions.filtered(action, _filtered_action(before))
        data = self._simulate(self._kept_on_ground(state.pipeline_state, rng), filtered, push_key)
        elapsed, feet = before["elapsed"] + 1, feet_of(robot, data)
        info = before | {
            "rng": rng,
            "elapsed": elapsed,
            "last_action": action,
            "feet": feet,
            "air_time": jnp.where(feet.down, 0, before["air_time"] + self.dt),
        }
        if description.joints.action_filter:
            info["filtered_action"] = filtered
        now, terms = self._read(data, info)
        step = Step(
            now=now,
            terms=terms,
            feet=feet,
            feet_before=before["feet"],
            air_time=before["air_time"],
            action_before=before["last_action"],
            torques=data.qfrc_actuator[robot.qvel],
            phase=self._cycles(elapsed),
            fallen=self._has_fallen(now, feet, data).astype(state.done.dtype),
        )
        rewards = {f"reward/{name}": x for name, x in self._reward(step).items()}
        errors = {name: error(now) for name, error in _ERRORS.items()}
        metrics = {**state.metrics, **errors, "falls": step.fallen, **rewards}

        # After the reward, so that an action is judged by the command that the policy saw.
        info["command"] = self._next_command(now.command, elapsed, command_key)
        now, terms = self._read(data, info)
        frame = self.observer.frame(terms, noise_key)
        info["frames"] = jnp.concatenate([frame[None], before["frames"][:-1]])
        # Never negative, or falling at once would be a way to stop the penalties.
        reward = jnp.maximum(sum(rewards.values()), 0.0)
        return State(data, self._observe(now, info), reward, step.fallen, metrics, info)

    def with_noise(self, state: State, amount: jax.Array, key: jax.Array) -> State:
        """Returns the state with so many times a real sensor's noise on its newest readings."""
        frames = self.observer.with_sensor_noise(state.info["frames"], amount, key)
        return self._with_frames(state, frames)

    def with_command(self, state: State, command: jax.Array) -> State:
        """Returns the state with another command. At a start, the whole history has it."""
        info = state.info | {"command": command}
        ages = jnp.where((info["elapsed"] == 0) & self.has_history, self.observer.length, 1)
        ages *= (command != state.info["command"]).any()  # or the frames would lose their noise
        _, terms = self._read(state.pipeline_state, info)
        frames = self.observer.with_command(info["frames"], terms, ages)
        privileged = state.obs["privileged_state"].at[_COMMAND].set(command)
        obs = state.obs | {"privileged_state": privileged}
        return self._with_frames(state.replace(obs=obs, info=info), frames)

    def with_empty_history(self, state: State, empty: jax.Array) -> State:
        """Returns the state, with zeros before its newest readings if it is to be `empty`."""
        frames = state.info["frames"]
        return self._with_frames(state, frames.at[1:].set(jnp.where(empty, 0, frames[1:])))

    def _drawn_pose(self, key: jax.Array) -> tuple[jax.Array, Feet]:
        row = jax.random.randint(key, (), 0, len(self._poses[0]))
        return jax.tree.map(lambda x: jnp.asarray(x)[row], self._poses)

    def _kept_on_ground(self, data: mjx.Data, key: jax.Array) -> mjx.Data:
        """Returns the data, with a robot that has come to the ground's edge at rest at a start."""
        if self._robot.ground.extent is None:
            return data
        again = must_start_again(self._robot, data.qpos)
        qpos, _ = self._drawn_pose(jax.random.fold_in(key, 1))
        return data.replace(
            qpos=jnp.where(again, qpos, data.qpos), qvel=jnp.where(again, 0, data.qvel)
        )

    def _with_frames(self, state: State, frames: jax.Array) -> State:
        obs = state.obs | {"state": self.observer.observation(frames)}
        return state.replace(obs=obs, info=state.info | {"frames": frames})

    def _read(self, data: mjx.Data, info: dict[str, Any]) -> tuple[Readings, Terms]:
        cycles = self._cycles(info["elapsed"])
        phase = cycles - jnp.floor(cycles)
        now = read(self._robot, data, info["feet"], info["command"], info["last_action"], phase)
        return now, self._sensors.terms(now, data, info["elapsed"], _filtered_action(info))

    def _cycles(self, elapsed: jax.Array) -> jax.Array:
        return elapsed * (self.dt / self._description.gait.period)

    def _simulate(self, data: mjx.Data, action: jax.Array, key: jax.Array) -> mjx.Data:
        """Returns the data after one action's physics steps, and perhaps a push before them."""
        robot, pushes = self._robot, self._description.pushes
        if self.needs_c_mujoco and not engines_are_opaque():
            raise UsageError(f"this robot runs only with `physics` mujoco: {self.needs_c_mujoco}")
        data = data.replace(ctrl=self._actions.controls(action, data.qpos))
        if pushes.velocity:
            data = self._pushed(data, randomization.draw_push(pushes, self.dt, key))

        model = self._stepped_model()

        def substep(data: mjx.Data, _: None) -> tuple[mjx.Data, None]:
            return mjx.step(model, data), None

        return jax.lax.scan(substep, data, length=robot.decimation)[0]

    def _stepped_model(self) -> mjx.Model:
        """Returns the model, in which the armature that stands for damping follows a shift."""
        model, compiled, robot = self._mjx_model, self.mj_model, self._robot
        if not robot.damping_in_armature:
            return model
        timestep, armature = compiled.opt.timestep, model.dof_armature
        with jax.ensure_compile_time_eval():  # so that without a shift it stays a constant
            armature += timestep * (model.dof_damping - compiled.dof_damping.astype(np.float32))
            if robot.kd_in_armature:
                kd, own_kd = -model.actuator_biasprm[:, 2], -compiled.actuator_biasprm[:, 2]
                dofs = compiled.jnt_dofadr[compiled.actuator_trnid[:, 0]]
                armature = armature.at[dofs].add(timestep * (kd - own_kd.astype(np.float32)))
        return model.replace(dof_armature=armature)

    def _pushed(self, data: mjx.Data, velocity: jax.Array) -> mjx.Data:
        return data.replace(qvel=data.qvel.at[self._robot.base_qvel + np.arange(2)].add(velocity))

    def _next_command(self, command: jax.Array, elapsed: jax.Array, key: jax.Array) -> jax.Array:
        commands = self._description.commands
        steps = int(np.clip(round(commands.seconds / self.dt), 1, 2**30))
        return jnp.where(elapsed % steps == 0, randomization.draw_command(commands, key), command)

    def _has_fallen(self, now: Readings, feet: Feet, data: mjx.Data) -> jax.Array:
        robot = self._robot
        tilt = min(self._description.termination.tilt, np.pi)
        height = now.height[0]
        # Over a step's edge the base is low, though the robot stands.
        if robot.ground.level is None:
            base = data.qpos[robot.base_qpos :][:3]
            over_feet = jnp.tile(base, (len(robot.feet), 1)).at[:, :2].set(feet.places)
            rise = robot.ground.below(base[None])[0] - robot.ground.below(over_feet).mean()
            height += jnp.maximum(rise, 0)
        fallen = (-now.gravity[2] < np.cos(tilt)) | (height < self._lowest)
        if robot.fragile:
            fallen |= robot.ground.gap(robot.fragile, data) < TOUCHING
        return fallen

    @property
    def _lowest(self) -> float:
        """The base's height below which the robot has fallen."""
        height = self._description.termination.height
        return self._robot.height / 2 if height is None else height

    def _check_standing(self) -> None:
        """Refuses a robot that counts as fallen in its home pose."""
        robot = self._robot
        data = mujoco.MjData(self.mj_model)
        data.qpos = robot.standing
        mujoco.mj_kinematics(self.mj_model, data)
        if robot.height <= self._lowest:
            raise UsageError(
                f"termination.height: at home the base is only {robot.height:.3g} m high"
            )
        if robot.fragile and robot.fragile.bottom(data) - robot.floor < TOUCHING:
            raise UsageError(
                "termination.touching: the robot lies on the floor at home, on its feet "
                f"{', '.join(robot.feet)} and more. Check feet and joints.home"
            )

    def _observe(self, now: Readings, info: dict[str, Any]) -> dict[str, jax.Array]:
        """Returns the policy's observation, and the critic's: all readings, and the physics."""
        differences = []
        for name, entries in _SHIFTED_FIELDS.items():
            nominal = getattr(self.mj_model, name).astype(np.float32)
            differences.append((getattr(self._mjx_model, name) - nominal)[entries].sum())
        return {
            "state": self.observer.observation(info["frames"]),
            "privileged_state": jnp.concatenate([*now, jnp.stack(differences)]),
        }


def _filtered_action(info: dict[str, Any]) -> jax.Array:
    """Returns the action that the servos last got. It is kept apart only if there is a filter."""
    return info.get("filtered_action", info["last_action"])
