<mujoco model="arm">
  <compiler angle="radian"/>
  <option timestep="0.01" iterations="1" ls_iterations="4">
    <flag contact="disable" eulerdamp="disable"/>
  </option>
  <default>
    <joint damping="1.5" armature="0.05"/>
    <geom type="capsule" size="0.03" density="500"/>
    <motor ctrlrange="-1 1" gear="8"/>
  </default>
  <worldbody>
    <light pos="0 0 2"/>
    <body name="turret" pos="0 0 0.1">
      <joint name="yaw" axis="0 0 1"/>
      <geom fromto="0 0 -0.1 0 0 0.1"/>
      <body name="upper_arm" pos="0 0 0.1">
        <joint name="shoulder" axis="0 1 0"/>
        <geom fromto="0 0 0 0.3 0 0"/>
        <body name="forearm" pos="0.3 0 0">
          <joint name="elbow" axis="0 1 0"/>
          <geom fromto="0 0 0 0.3 0 0"/>
          <site name="tip" pos="0.3 0 0"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="yaw" joint="yaw"/>
    <motor name="shoulder" joint="shoulder"/>
    <motor name="elbow" joint="elbow"/>
  </actuator>
</mujoco>
