format: 1
name: host
description: This machine, with the best instruction set that it has
cpu:
  isa: host
