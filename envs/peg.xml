<mujoco model="peg">
  <option timestep="0.005" integrator="implicitfast" iterations="2" ls_iterations="6">
    <flag eulerdamp="disable"/>
  </option>
  <statistic center="0 0 0.03" extent="0.2"/>
  <default>
    <geom contype="0" conaffinity="0" solref="0.01 1" solimp="0.95 0.99 0.001"/>
    <default class="wall">
      <geom type="box" conaffinity="1" rgba="0.7 0.7 0.75 0.5"/>
    </default>
    <default class="servo">
      <joint type="slide" damping="20"/>
      <position kp="500"/>
    </default>
  </default>
  <worldbody>
    <light pos="0 0 1"/>
    <geom type="plane" size="0.3 0.3 0.01" conaffinity="1" rgba="0.4 0.45 0.5 1"/>
    <!-- A square hole, 7 mm wide and 30 mm deep. -->
    <body name="hole" mocap="true">
      <geom class="wall" pos="0.0385 0 0.015" size="0.035 0.0735 0.015"/>
      <geom class="wall" pos="-0.0385 0 0.015" size="0.035 0.0735 0.015"/>
      <geom class="wall" pos="0 0.0385 0.015" size="0.0735 0.035 0.015"/>
      <geom class="wall" pos="0 -0.0385 0.015" size="0.0735 0.035 0.015"/>
    </body>
    <!-- A hand on three servos. Its origin is at the peg's tip while the wrist is straight. -->
    <body name="hand" gravcomp="1">
      <joint name="x" class="servo" axis="1 0 0"/>
      <joint name="y" class="servo" axis="0 1 0"/>
      <joint name="z" class="servo" axis="0 0 1"/>
      <geom type="box" pos="0 0 0.065" size="0.015 0.015 0.01" mass="0.5" rgba="0.2 0.2 0.25 1"/>
      <!-- A peg of 6 mm, on a springy wrist. -->
      <body name="peg" pos="0 0 0.055">
        <joint name="roll" axis="1 0 0" stiffness="2" damping="0.02" armature="1e-4"/>
        <joint name="pitch" axis="0 1 0" stiffness="2" damping="0.02" armature="1e-4"/>
        <geom type="capsule" fromto="0 0 0 0 0 -0.052" size="0.003" mass="0.05" contype="1" rgba="0.9 0.5 0.1 1"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position class="servo" joint="x"/>
    <position class="servo" joint="y"/>
    <position class="servo" joint="z"/>
  </actuator>
</mujoco>
