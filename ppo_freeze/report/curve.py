from ppo_freeze.report.curves import write_curve as write_curve
