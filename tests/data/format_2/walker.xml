
    <mujoco>
      <compiler angle="radian"/>
      <option timestep="0.005"/>
      <default><joint armature="0.01"/></default>
      <worldbody><geom name="floor" type="plane" size="0 0 1"/>
        <body name="trunk" pos="0 0 0.5">
          <freejoint/><geom type="box" size="0.18 0.08 0.03" mass="3"/>
<body name="fl_leg" pos="0.15 0.1 0">
  <joint name="fl_hip" axis="0 1 0" range="-1 1"/>
  <geom type="capsule" fromto="0 0 0 0 0 -0.15" size="0.01" mass="0.2"/>
  <geom name="fl_foot" pos="0 0 -0.2" size="0.02" mass="0.05"/>
</body>
<body name="fr_leg" pos="0.15 -0.1 0">
  <joint name="fr_hip" axis="0 1 0" range="-1 1"/>
  <geom type="capsule" fromto="0 0 0 0 0 -0.15" size="0.01" mass="0.2"/>
  <geom name="fr_foot" pos="0 0 -0.2" size="0.02" mass="0.05"/>
</body>
<body name="rl_leg" pos="-0.15 0.1 0">
  <joint name="rl_hip" axis="0 1 0" range="-1 1"/>
  <geom type="capsule" fromto="0 0 0 0 0 -0.15" size="0.01" mass="0.2"/>
  <geom name="rl_foot" pos="0 0 -0.2" size="0.02" mass="0.05"/>
</body>
<body name="rr_leg" pos="-0.15 -0.1 0">
  <joint name="rr_hip" axis="0 1 0" range="-1 1"/>
  <geom type="capsule" fromto="0 0 0 0 0 -0.15" size="0.01" mass="0.2"/>
  <geom name="rr_foot" pos="0 0 -0.2" size="0.02" mass="0.05"/>
</body>
        </body>
      </worldbody>
      <actuator><motor name="fl" joint="fl_hip" gear="2" ctrlrange="-2 2"/><motor name="fr" joint="fr_hip" gear="2" ctrlrange="-2 2"/><motor name="rl" joint="rl_hip" gear="2" ctrlrange="-2 2"/><motor name="rr" joint="rr_hip" gear="2" ctrlrange="-2 2"/></actuator>
    </mujoco>