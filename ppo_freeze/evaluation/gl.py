from ppo_freeze.evaluation.video import working_gl as working_gl
