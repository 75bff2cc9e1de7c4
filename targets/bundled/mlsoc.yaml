# yaml-language-server: $schema=../target.schema.json
#
# An ILLUSTRATIVE accelerator, in the spirit of edge chips of the 50 TOPS class. Every figure is our own choice:
# none comes from a vendor or from measured silicon. Sizes are in bits, energies in pJ, and areas in mm2.
format: 1
name: mlsoc
description: An illustrative system-on-chip, with this machine standing in for its application processor

cpu:
  isa: host

clock_mhz: 1000

# 10 x 10 tiles of 16 x 16 multipliers: 51 TOPS at 1 GHz.
operational_array:
  dimensions: [D1, D2, D3, D4]
  sizes: [16, 16, 10, 10]
  unit_energy: 0.1
  unit_area: 0.0004

vector_unit: {lanes: 256, lane_energy: 1.0, lane_area: 0.004}

memories:
  weight_registers:  # each weight is broadcast to all the tiles
    size: 128
    r_cost: 0.5
    w_cost: 0.1
    operands: [I2]
    served_dimensions: [D3, D4]
    ports:
      - {name: r_port_1, type: read, bandwidth_min: 8, bandwidth_max: 8, allocation: ["I2, tl"]}
      - {name: w_port_1, type: write, bandwidth_min: 8, bandwidth_max: 8, allocation: ["I2, fh"]}

  accumulators:  # 16 sums under each adder tree
    size: 512
    r_cost: 0.1
    w_cost: 0.1
    operands: [O]
    served_dimensions: [D2]
    ports:
      - {name: r_port_1, type: read, bandwidth_min: 32, bandwidth_max: 32, allocation: ["O, tl"]}
      - {name: r_port_2, type: read, bandwidth_min: 32, bandwidth_max: 32, allocation: ["O, th"]}
      - {name: w_port_1, type: write, bandwidth_min: 32, bandwidth_max: 32, allocation: ["O, fl"]}
      - {name: w_port_2, type: write, bandwidth_min: 32, bandwidth_max: 32, allocation: ["O, fh"]}

  tile_buffer:  # 2 MiB, banked across the tiles
    size: 16777216
    r_cost: 400
    w_cost: 450
    area: 2.5
    operands: [I1, I2, O]
    served_dimensions: [D1, D2, D3, D4]
    ports:
      - {name: r_port_1, type: read, bandwidth_min: 128, bandwidth_max: 12800, allocation: ["I1, tl"]}
      - {name: r_port_2, type: read, bandwidth_min: 128, bandwidth_max: 12800, allocation: ["I2, tl"]}
      - {name: r_port_3, type: read, bandwidth_min: 128, bandwidth_max: 12800, allocation: ["O, tl", "O, th"]}
      - {name: w_port_1, type: write, bandwidth_min: 128, bandwidth_max: 12800, allocation: ["O, fl"]}
      - {name: w_port_2, type: write, bandwidth_min: 128, bandwidth_max: 12800, allocation: ["I1, fh", "I2, fh", "O, fh"]}

  sram:  # 24 MiB
    size: 201326592
    r_cost: 600
    w_cost: 650
    area: 24
    operands: [I1, I2, O]
    served_dimensions: [D1, D2, D3, D4]
    ports:
      - name: r_port_1
        type: read
        bandwidth_min: 128
        bandwidth_max: 4096
        allocation: ["I1, tl", "I2, tl", "O, tl", "O, th"]
      - name: w_port_1
        type: write
        bandwidth_min: 128
        bandwidth_max: 4096
        allocation: ["I1, fh", "I2, fh", "O, fh", "O, fl"]

  dram:  # 4 GiB, 32 GB/s at 1 GHz
    size: 34359738368
    r_cost: 1500
    w_cost: 1600
    operands: [I1, I2, O]
    served_dimensions: [D1, D2, D3, D4]
    ports:
      - name: rw_port_1
        type: read_write
        bandwidth_min: 256
        bandwidth_max: 256
        allocation: ["I1, tl", "I2, tl", "O, tl", "O, fl"]

backends:
  mla:
    layout: tiled
    launch_cycles: 2000
    operators:
      conv: {type: [int8, uint8], rank: 4, stride: {max: 31}, dilation: {max: 63}}
      matmul: {type: [int8, uint8], rank: {min: 3}}
      pool: {type: [int8, uint8, int32], rank: 4, axis: [1, 2], window: {max: 127}, dilation: 1}
      reduce: {type: [int8, uint8, int32], rank: 4, axis: [1, 2], by: [add, max]}
      requantize:
      lookup:
      cast: {type: [int8, uint8]}
      reshape: {type: [int8, uint8]}
      broadcast: {type: [int8, uint8]}
      transpose: {type: [int8, uint8], axis: {min: 1}}
      concat: {type: [int8, uint8], axis: {min: 1}}
      slice: {type: [int8, uint8], stride: {min: 1}}
      pad: {type: [int8, uint8], axis: [1, 2]}

  ev:
    bytes_per_cycle: 32
    energy_per_cycle: 200
    operators:
      quantize:
      dequantize:
      requantize:
      cast:
      bitcast:
      reshape:
      transpose:
      slice:
      pad:
      concat:
      softmax:
      # Enough to normalise an input, and to take the sigmoid of an output.
      add: {type: float32}
      sub: {type: float32}
      mul: {type: float32}
      div: {type: float32}
      neg: {type: float32}
      exp: {type: float32}

  apu:
    operations_per_cycle: 16
    energy_per_cycle: 500
