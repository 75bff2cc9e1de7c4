# yaml-language-server: $schema=../target.schema.json
#
# Gemmini, Berkeley's systolic accelerator, as the DOSA project measured it on FireSim. The fields marked "fitted" come
# from the runs that `bench/gemmini.py` reads, and the other times from the design. The energies are placeholders.
format: 1
name: gemmini
description: Gemmini with 16 x 16 multipliers, fitted to measured cycles. Its energies are placeholders

commands:  # one command loads and computes a tile, so its transfers are not issued apart
  issue_cycles: 1
  matmul_issue_cycles: 127  # fitted
  conv_issue_cycles: 270  # fitted
  start_cycles: 600  # fitted

operational_array:
  dimensions: [D1, D2]
  sizes: [16, 16]
  unit_energy: 0.1
  systolic_dimensions: [D1, D2]
  dataflow:
    stationary: weights
    across: {D1: [filters, groups], D2: [channels]}
    preload_cycles: 16
    instruction_pixels: 16
    instruction_cycles: 4

memories:
  registers:  # the weight in use, and the next one
    size: 16
    r_cost: 0.01
    w_cost: 0.01
    operands: [I2]
    served_dimensions: []
    ports:
      - {name: r_port_1, type: read, bandwidth_min: 8, bandwidth_max: 8, allocation: ["I2, tl"]}
      - {name: w_port_1, type: write, bandwidth_min: 8, bandwidth_max: 8, allocation: ["I2, fh"]}

  accumulator:  # 4 MiB, in rows of a sum for each column
    size: 33554432
    r_cost: 50
    w_cost: 50
    operands: [O]
    served_dimensions: [D1, D2]
    ports:
      - {name: r_port_1, type: read, bandwidth_min: 512, bandwidth_max: 512, allocation: ["O, tl", "O, th"]}
      - {name: w_port_1, type: write, bandwidth_min: 512, bandwidth_max: 512, allocation: ["O, fl"]}

  scratchpad:  # 4 MiB, in rows of a byte for each row of the array
    size: 33554432
    r_cost: 20
    w_cost: 20
    operands: [I1, I2]
    served_dimensions: [D1, D2]
    joins_rows: false
    ports:
      - {name: r_port_1, type: read, bandwidth_min: 128, bandwidth_max: 128, allocation: ["I1, tl"]}
      - {name: r_port_2, type: read, bandwidth_min: 128, bandwidth_max: 128, allocation: ["I2, tl"]}
      - {name: w_port_1, type: write, bandwidth_min: 128, bandwidth_max: 128, allocation: ["I1, fh", "I2, fh"]}

  dram:  # with the two caches in front of it
    size: 34359738368
    r_cost: 700
    w_cost: 700
    operands: [I1, I2, O]
    served_dimensions: [D1, D2]
    joins_rows: false
    burst_size: 512
    latency: 20  # assumed: the runs hardly depend on it
    read_burst_cycles: 1  # fitted
    write_burst_cycles: 3  # fitted
    ports:
      - name: rw_port_1
        type: read_write
        bandwidth_min: 8
        bandwidth_max: 74  # fitted
        allocation: ["I1, tl", "I2, tl", "O, fl"]
