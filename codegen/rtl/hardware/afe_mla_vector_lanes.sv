// The lanes of the vector unit, and the tree that reduces across them. afe_mla.h says what each instruction computes.
module afe_mla_vector_lanes (
    input  logic                                           clock,
    input  logic                                           takes_item,
    input  logic                                           closes_item,
    input  instruction_t                                   instruction,
    input  stream_t                                        load,
    input  logic [VECTOR_LANES*OUTPUT_LOOPS*LANE_BITS-1:0] lane_indices,
    input  logic [8*READ_BYTES-1:0]                        data,  // a beat of the load
    input  place_t                                         data_place,
    input  place_t                                         data_bytes,
    input  logic                                           opens_row,  // a reduction starts afresh
    input  lane_t                                          lanes_of_row,
    input  index_t                                         left_of_row,  // from this vector's first element on
    output logic [VECTOR_LANES*SUM_BITS-1:0]               values  // of the latest store
);
  localparam int TOTAL_BITS = 50;
  localparam logic [31:0] LOWEST = 32'hff7f_ffff;
  localparam logic [30:0] LARGEST_TERM = 31'h4e80_0000;  // 2^30
  localparam logic [31:0] FIXED_ONE = 32'h4780_0000;  // 2^16
  localparam logic [30:0] LARGEST_POWER = 31'h4afe_0000;  // 127 * 2^16

  logic [VECTOR_LANES*SUM_BITS-1:0] registers[VECTOR_REGISTERS];
  logic [VECTOR_LANES*SUM_BITS-1:0] gathered;  // the bytes of a load's earlier beats
  logic [TOTAL_BITS-1:0] row_total;
  sum_t row_greatest;
  value_t a_source, b_source, c_source;
  logic unused_fields;  // The front has dealt with the order of the instructions, and with where the data lies.

  assign {a_source, b_source, c_source} = instruction.sources;
  assign unused_fields = |{instruction, load};

  // Of a number with 16 bits after the point.
  function automatic sum_t power_of_two(input logic [23:0] fixed);
    logic [31:0] total;
    total = 32'd2564 * fixed[15:0];
    total = ((total >> 16) + 32'd7416) * fixed[15:0];
    total = ((total >> 16) + 32'd22788) * fixed[15:0];
    power_of_two = {1'b0, fixed[23:16] + 8'd127, 23'(total >> 8)};
  endfunction

  always_ff @(posedge clock)
    if (takes_item && instruction.opcode == OP_LOAD) begin : capture
      logic [VECTOR_LANES*SUM_BITS-1:0] elements, floats;
      logic [8*READ_BYTES-1:0] bus;
      place_t first, position;
      sum_t element;
      bus = data;
      elements = gathered;
      for (int lane = 0; lane < VECTOR_LANES; lane++) begin
        first = '0;
        for (int loop = 0; loop < OUTPUT_LOOPS; loop++)
          first += lane_indices[(lane*OUTPUT_LOOPS+loop)*LANE_BITS+:LANE_BITS] * load.places[loop];
        element = elements[lane*SUM_BITS+:SUM_BITS];
        for (int part = 0; part < SUM_BYTES; part++) begin
          position = first + PLACE_BITS'(part) - data_place;
          if (position < data_bytes) element[8*part+:8] = bus[8*position+:8];
        end
        elements[lane*SUM_BITS+:SUM_BITS] = element;
        if (!instruction.is_float) element = float_of(widened(element, load.size, load.is_signed));
        floats[lane*SUM_BITS+:SUM_BITS] = element;
      end
      gathered <= elements;
      if (closes_item) registers[instruction.target] <= floats;
    end else if (takes_item && closes_item) begin : compute
      logic [VECTOR_LANES*SUM_BITS-1:0] all_a, all_b, all_c, results;
      logic [TOTAL_BITS-1:0] total;
      sum_t a, b, c, result, low, high, greatest;
      logic is_in_row;
      all_a = registers[REGISTER_BITS'(a_source.number)];
      all_b = registers[REGISTER_BITS'(b_source.number)];
      all_c = registers[REGISTER_BITS'(c_source.number)];
      total = opens_row ? '0 : row_total;
      greatest = opens_row ? LOWEST : row_greatest;
      for (int lane = 0; lane < VECTOR_LANES; lane++) begin
        a = a_source.is_register ? all_a[lane*SUM_BITS+:SUM_BITS] : a_source.number;
        b = b_source.is_register ? all_b[lane*SUM_BITS+:SUM_BITS] : b_source.number;
        c = c_source.is_register ? all_c[lane*SUM_BITS+:SUM_BITS] : c_source.number;
        is_in_row = LANE_BITS'(lane) < lanes_of_row && INDEX_BITS'(lane) < left_of_row;
        // A lane has one multiplier, and one unit that rounds to an integer.
        {result, low, high} = {a, b, c};
        if (instruction.opcode == OP_EXP2) {b, low, high} = {FIXED_ONE, 1'b1, LARGEST_POWER, 1'b0, LARGEST_POWER};
        if (instruction.opcode == OP_ROW_SUM) {low, high} = {1'b1, LARGEST_TERM, 1'b0, LARGEST_TERM};
        if (instruction.opcode == OP_MAD || instruction.opcode == OP_EXP2 || instruction.opcode == OP_ROW_SUM)
          result = float_product(a, b);
        if (instruction.opcode == OP_EXP2 || instruction.opcode == OP_ROW_SUM
            || instruction.opcode == OP_STORE && !instruction.is_float)
          result = float_clamped(result, low, high);
        case (instruction.opcode)
          OP_STORE:
          if (instruction.is_float) begin
            if (!float_is_less(low, result)) result = low;
            if (!float_is_less(result, high)) result = high;
          end
          OP_MAD:     result = float_sum(result, c);
          OP_MAX:     result = float_is_less(b, a) ? a : b;
          OP_MIN:     result = float_is_less(a, b) ? a : b;
          OP_PICK:    result = float_is_less(a, '0) ? b : c;
          OP_DIV:     result = float_quotient(a, b);
          OP_SQRT:    result = float_root(a);
          OP_EXP2:    result = power_of_two(result[23:0]);
          OP_ROW_SUM: if (is_in_row) total += {{TOTAL_BITS - SUM_BITS{result[31]}}, result};
          default:    if (is_in_row && float_is_less(greatest, a)) greatest = a;
        endcase
        results[lane*SUM_BITS+:SUM_BITS] = result;
      end
      // After a row's last vector, every lane has the whole row's result.
      if (instruction.opcode == OP_ROW_SUM) begin
        row_total <= total;
        result = float_rounded(total[TOTAL_BITS-1], 10'sd176, total[TOTAL_BITS-1] ? -total : total);
        results = {VECTOR_LANES{result}};
      end
      if (instruction.opcode == OP_ROW_MAX) begin
        row_greatest <= greatest;
        results = {VECTOR_LANES{greatest[30:0] == 0 ? 32'b0 : greatest}};
      end
      if (instruction.opcode == OP_STORE) values <= results;
      else registers[instruction.target] <= results;
    end
endmodule
