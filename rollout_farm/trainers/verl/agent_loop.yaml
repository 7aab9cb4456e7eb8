- name: rollout_farm
  _target_: rollout_farm.trainers.verl.agent_loop.FarmAgentLoop
