// The vector unit. Its front walks the rows of a box, lists each row's instructions, and asks for the data of their
// loads. The lanes then take one instruction, or one beat of a load, a cycle, and the writer has what they store.
module afe_mla_vector #(
    parameter int CLIENT = 0
) (
    input  logic     clock,
    input  logic     reset,
    input  logic     start,
    input  vector_t  command,
    output logic     busy,
    output read_t    read,
    input  logic     read_granted,
    input  replies_t replies,
    output write_t   write,
    input  logic     write_granted
);
  localparam int AT_BITS = OUTPUT_LOOPS * INDEX_BITS;
  localparam int NOTE_BITS = AT_BITS + STEP_BITS + 2 * PLACE_BITS + 2;

  logic [VECTOR_LANES*OUTPUT_LOOPS*LANE_BITS-1:0] lane_indices;
  logic [INPUTS*STREAM_BITS-1:0] loads;
  logic [INSTRUCTIONS*INSTRUCTION_BITS-1:0] instructions;

  assign loads = command.loads;
  assign instructions = command.instructions;

  afe_mla_lanes #(.LANES(VECTOR_LANES), .COUNT(OUTPUT_LOOPS)) dealer (
      .clock, .start, .unrolls((OUTPUT_LOOPS * LANE_BITS)'(command.unrolls)), .indices(lane_indices)
  );

  // ---- The front ----

  logic [AT_BITS-1:0] at;
  logic [OUTPUT_LOOPS-1:0] ends;
  logic [STEP_BITS-1:0] step, pass_start;
  logic [$clog2(SLOW_CYCLES)-1:0] waited;
  instruction_t listed;
  stream_t listed_load;
  logic is_listing, lists, is_load, is_last_beat, ends_item, goes_round, ends_row, unused_by_front;
  logic [PORTS-1:0] port;
  beat_t beat;
  place_t place, beat_bytes;

  assign listed = instructions[step*INSTRUCTION_BITS+:INSTRUCTION_BITS];
  assign listed_load = loads[listed.load*STREAM_BITS+:STREAM_BITS];
  assign unused_by_front = |listed;
  assign is_load = is_listing && listed.opcode == OP_LOAD;
  assign beat_bytes = PLACE_BITS'(beat.length);
  assign goes_round = listed.ends_pass && listed.repeats && !ends[LOOP_G];
  assign ends_row = listed.opcode == OP_STORE && !goes_round;

  always_comb begin
    for (int loop = 0; loop < OUTPUT_LOOPS; loop++)
      ends[loop] = at[loop*INDEX_BITS+:INDEX_BITS] + INDEX_BITS'(command.unrolls[loop]) >= command.stops[loop];
    // The sources of a division or a square root stand for some cycles, before its result is taken.
    if (listed.opcode == OP_DIV || listed.opcode == OP_SQRT) ends_item = &waited;
    else ends_item = !is_load || is_last_beat;
  end

  afe_mla_stream beats (
      .clock, .reset, .is_active(is_load), .stream(listed_load), .unrolls(command.unrolls),
      .at((LOOPS * INDEX_BITS)'(at)), .offset(2'b0), .advance(lists && is_load), .port, .beat, .place,
      .is_last(is_last_beat)
  );

  always_ff @(posedge clock)
    if (reset) begin
      {is_listing, at, step, pass_start, waited} <= '0;
    end else if (start) begin
      is_listing <= 1;
    end else if (lists && !ends_item) begin
      waited <= waited + 1'b1;
    end else if (lists) begin : next_item
      logic [AT_BITS-1:0] next;
      logic carries;
      next = at;
      if (listed.ends_pass) next[LOOP_G*INDEX_BITS+:INDEX_BITS] = '0;
      if (goes_round)
        next[LOOP_G*INDEX_BITS+:INDEX_BITS] = at[LOOP_G*INDEX_BITS+:INDEX_BITS] + INDEX_BITS'(command.unrolls[LOOP_G]);
      carries = ends_row;
      for (int loop = LOOP_OX; loop >= 0; loop--)
        if (carries) begin
          carries = ends[loop];
          next[loop*INDEX_BITS+:INDEX_BITS] =
              carries ? '0 : at[loop*INDEX_BITS+:INDEX_BITS] + INDEX_BITS'(command.unrolls[loop]);
        end
      at <= next;
      waited <= '0;
      is_listing <= !carries;
      if (goes_round) step <= pass_start;
      else if (ends_row) {step, pass_start} <= '0;
      else if (listed.ends_pass) {step, pass_start} <= {2{step + 1'b1}};
      else step <= step + 1'b1;
    end

  // ---- The lanes ----

  logic has_item, takes_item, closes_item, is_last_item, stores;
  logic [AT_BITS-1:0] item_at, vector_at;
  logic [STEP_BITS-1:0] item_step;
  instruction_t instruction;
  place_t data_place, data_bytes;
  logic [8*READ_BYTES-1:0] data;
  logic [VECTOR_LANES*SUM_BITS-1:0] values;
  logic has_vector, vector_is_last, writer_takes, finishes;

  afe_mla_reader #(.CLIENT(CLIENT), .ENTRIES(VECTOR_READS), .NOTE_BITS(NOTE_BITS)) reader (
      .clock, .reset, .asks(is_listing), .port(is_load ? port : PORTS'(0)), .beat,
      .note({at, step, place, beat_bytes, ends_item, ends_row && &ends[LOOP_OX:0]}),
      .accepts(lists), .read, .read_granted, .replies, .has_oldest(has_item),
      .oldest_note({item_at, item_step, data_place, data_bytes, closes_item, is_last_item}),
      .oldest_data(data), .pop(takes_item)
  );

  assign instruction = instructions[item_step*INSTRUCTION_BITS+:INSTRUCTION_BITS];
  assign takes_item = has_item && (instruction.opcode != OP_STORE || !has_vector || writer_takes);
  assign stores = takes_item && instruction.opcode == OP_STORE;

  afe_mla_vector_lanes lanes (
      .clock, .takes_item, .closes_item, .instruction, .load(loads[instruction.load*STREAM_BITS+:STREAM_BITS]),
      .lane_indices, .data, .data_place, .data_bytes,
      .opens_row(item_at[LOOP_G*INDEX_BITS+:INDEX_BITS] == 0),
      .lanes_of_row(command.unrolls[LOOP_G]),
      .left_of_row(command.stops[LOOP_G] - item_at[LOOP_G*INDEX_BITS+:INDEX_BITS]), .values
  );

  always_ff @(posedge clock) begin
    if (stores) {vector_at, vector_is_last} <= {item_at, is_last_item};
    if (reset) has_vector <= 0;
    else if (stores || writer_takes) has_vector <= stores;
    if (reset) busy <= 0;
    else if (start || finishes) busy <= start;
  end

  afe_mla_writer #(.LANES(VECTOR_LANES)) writer (
      .clock, .reset, .stream(command.target), .unrolls(command.unrolls), .stops(command.stops),
      .column_indices(lane_indices), .has_vector, .values, .vector_at, .vector_is_last, .takes(writer_takes),
      .finishes_tile(finishes), .write, .write_granted
  );
endmodule
