// The lanes of post-processing. Each has a running value, a float total, and a register for each load.
// Without HAS_POST they can only combine sums with those in memory.
module afe_mla_post #(
    parameter logic HAS_POST = 1
) (
    input  logic                                      clock,
    input  logic [1:0]                                combine,
    input  logic [LOADS-1:0]                          tables,
    input  logic [LOADS*STREAM_BITS-1:0]              loads,
    input  logic [OPS*OP_BITS-1:0]                    ops,
    input  logic [COLUMNS*OUTPUT_LOOPS*LANE_BITS-1:0] column_indices,
    input  logic                                      takes_item,
    input  logic [ENTRY_BITS-1:0]                     entry,
    input  logic                                      opens_vector,  // the running value is `sums`
    input  logic                                      closes_item,
    input  logic [8*READ_BYTES-1:0]                   data,  // a beat of a load
    input  place_t                                    data_place,
    input  place_t                                    data_bytes,
    input  logic [COLUMNS*SUM_BITS-1:0]               sums,
    output logic [COLUMNS*SUM_BITS-1:0]               values
);
  localparam int REGISTERS = HAS_POST ? LOADS : 2;
  localparam int BITS = $clog2(REGISTERS);

  logic [COLUMNS*SUM_BITS-1:0] registers[REGISTERS];
  logic [COLUMNS*SUM_BITS-1:0] totals;
  logic [ENTRY_BITS-1:0] op_number;
  stream_t load;
  op_t op;
  logic is_table, unused_addressing;

  assign op_number = entry - ENTRY_BITS'(LOADS);
  assign load = loads[entry*STREAM_BITS+:STREAM_BITS];
  assign op = ops[op_number*OP_BITS+:OP_BITS];
  assign is_table = HAS_POST && (tables & LOADS'(1) << entry) != 0;
  assign unused_addressing = |load;  // The front has dealt with where the data lies.

  function automatic sum_t chosen(input logic [1:0] origin, input sum_t number, input sum_t value, input sum_t loaded);
    case (origin)
      RUNNING: chosen = value;
      LOADED:  chosen = loaded;
      default: chosen = number;
    endcase
  endfunction

  always_ff @(posedge clock)
    if (takes_item && entry < ENTRY_BITS'(LOADS)) begin : capture
      // A table passes by whole, and each lane takes the entry that its value names.
      logic [COLUMNS*SUM_BITS-1:0] running, loaded;
      logic [8*READ_BYTES-1:0] bus;
      place_t first, position;
      sum_t value, element;
      running = opens_vector ? sums : values;
      bus = data;
      loaded = registers[BITS'(entry)];
      for (int column = 0; column < COLUMNS; column++) begin
        value = running[column*SUM_BITS+:SUM_BITS];
        first = is_table ? PLACE_BITS'(value[7:0]) * PLACE_BITS'(load.size) : '0;
        for (int loop = 0; loop < OUTPUT_LOOPS; loop++)
          first += column_indices[(column*OUTPUT_LOOPS+loop)*LANE_BITS+:LANE_BITS] * load.places[loop];
        element = loaded[column*SUM_BITS+:SUM_BITS];
        for (int part = 0; part < SUM_BYTES; part++) begin
          position = first + PLACE_BITS'(part) - data_place;
          if (position < data_bytes) element[8*part+:8] = bus[8*position+:8];
        end
        element = widened(element, load.size, load.is_signed);
        loaded[column*SUM_BITS+:SUM_BITS] = element;
        if (closes_item && is_table) value = element;
        if (closes_item && entry == 0) value = combined(combine, value, element);
        values[column*SUM_BITS+:SUM_BITS] <= value;
      end
      registers[BITS'(entry)] <= loaded;
    end else if (takes_item && HAS_POST && entry < ENTRY_BITS'(ITEMS)) begin : compute
      logic [COLUMNS*SUM_BITS-1:0] running, xs, biases, factors;
      sum_t value, x, bias, total;
      running = opens_vector ? sums : values;
      xs = registers[BITS'(op.x.number)];
      biases = registers[BITS'(op.bias.number)];
      factors = registers[BITS'(op.factor.number)];
      for (int column = 0; column < COLUMNS; column++) begin
        value = running[column*SUM_BITS+:SUM_BITS];
        x = chosen(op.x.origin, op.x.number, value, xs[column*SUM_BITS+:SUM_BITS]);
        bias = chosen(op.bias.origin, op.bias.number, value, biases[column*SUM_BITS+:SUM_BITS]);
        total = chosen(op.factor.origin, op.factor.number, value, factors[column*SUM_BITS+:SUM_BITS]);
        if (!op.is_offset) total = float_product(float_of(x + bias), total);
        if (!op.is_first) total = float_sum(totals[column*SUM_BITS+:SUM_BITS], total);
        if (op.is_last) value = float_clamped(total, op.low, op.high) + op.zero;
        totals[column*SUM_BITS+:SUM_BITS] <= total;
        values[column*SUM_BITS+:SUM_BITS] <= value;
      end
    end else if (takes_item && opens_vector) begin
      values <= sums;
    end
endmodule
