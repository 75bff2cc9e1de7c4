// Brings one input to the multipliers. It runs ahead of the steps, as far as each multiplier's latches allow.
// A beat is broadcast to the array, and each multiplier takes its bytes if their place lies within it.
module afe_mla_feed #(
    parameter int CLIENT = 0,
    parameter int BYTES = 1,    // of a latch
    parameter int PART_BYTES = 1,
    parameter int LATCHES = 2,
    parameter int READS = 4,
    parameter int WIDTH = 1     // of its port, in bytes
) (
    input  logic                                      clock,
    input  logic                                      reset,
    input  logic                                      start,
    input  nest_t                                     nest,
    input  logic [LEVEL_BITS-1:0]                     levels,  // for which the input stays
    input  logic [1:0]                                part_shift,  // from the loop over parts to this input's part
    input  stream_t                                   stream,
    input  logic [LOOPS*LANE_BITS-1:0]                unrolls,
    // From the cycle after `start`.
    input  logic [COLUMNS*OUTPUT_LOOPS*LANE_BITS-1:0] column_indices,
    input  logic [ROWS*REDUCED_LOOPS*LANE_BITS-1:0]   row_indices,
    output read_t                                     read,
    input  logic                                      read_granted,
    input  replies_t                                  replies,
    output logic                                      is_ready,
    output logic [COLUMNS*ROWS*8*BYTES-1:0]           values,
    input  logic                                      is_used_up
);
  localparam int LATCH_BITS = $clog2(LATCHES);
  localparam int POSITION_BITS = WIDTH > 1 ? $clog2(WIDTH) : 1;

  logic [ALL_LOOPS*INDEX_BITS-1:0] at, unused_outer;
  logic [LEVELS-1:0] ends;
  logic [PORTS-1:0] port;
  beat_t beat;
  place_t place, beat_bytes, data_place, data_bytes;
  logic [1:0] part_offset;
  logic was_start, is_fetching, fetches, is_last_beat, has_data, completes, captures, unused_data;
  logic [8*READ_BYTES-1:0] data;

  assign beat_bytes = PLACE_BITS'(beat.length);
  assign unused_data = |data;  // Other ports may be wider than this feed's.
  assign part_offset =
      2'((32'(at[LOOP_PART*INDEX_BITS+:INDEX_BITS]) >> part_shift) * PART_BYTES) & 2'(stream.size - 3'd1);

  afe_mla_nest steps (
      .clock, .reset, .nest, .skipped(levels), .inner(levels), .advance(fetches && is_last_beat),
      .at, .outer(unused_outer), .ends
  );
  afe_mla_stream beats (
      .clock, .reset, .is_active(is_fetching), .stream, .unrolls, .at(at[LOOPS*INDEX_BITS-1:0]), .offset(part_offset),
      .advance(fetches), .port, .beat, .place, .is_last(is_last_beat)
  );
  afe_mla_reader #(.CLIENT(CLIENT), .ENTRIES(READS), .NOTE_BITS(2 * PLACE_BITS + 1)) reader (
      .clock, .reset, .asks(is_fetching), .port, .beat, .note({place, beat_bytes, is_last_beat}),
      .accepts(fetches), .read, .read_granted, .replies,
      .has_oldest(has_data), .oldest_note({data_place, data_bytes, completes}), .oldest_data(data), .pop(captures)
  );

  // A multiplier's place is its column's plus its row's.
  logic [COLUMNS*PLACE_BITS-1:0] column_places;
  logic [ROWS*PLACE_BITS-1:0] row_places;

  always_ff @(posedge clock)
    if (was_start) begin : find_places
      place_t sum;
      for (int column = 0; column < COLUMNS; column++) begin
        sum = 0;
        for (int loop = 0; loop < OUTPUT_LOOPS; loop++)
          sum += column_indices[(column*OUTPUT_LOOPS+loop)*LANE_BITS+:LANE_BITS] * stream.places[loop];
        column_places[column*PLACE_BITS+:PLACE_BITS] <= sum;
      end
      for (int row = 0; row < ROWS; row++) begin
        sum = 0;
        for (int loop = 0; loop < REDUCED_LOOPS; loop++)
          sum += row_indices[(row*REDUCED_LOOPS+loop)*LANE_BITS+:LANE_BITS] * stream.places[OUTPUT_LOOPS+loop];
        row_places[row*PLACE_BITS+:PLACE_BITS] <= sum;
      end
    end

  logic [COLUMNS*ROWS*8*BYTES-1:0] latches[LATCHES];
  logic [LATCH_BITS-1:0] head, tail;
  logic [LATCH_BITS:0] full;

  assign captures = has_data && full != (LATCH_BITS + 1)'(LATCHES);
  assign is_ready = full != 0;
  assign values = latches[head];

  always_ff @(posedge clock)
    if (captures) begin : capture
      logic [COLUMNS*ROWS*8*BYTES-1:0] latched;
      logic [8*WIDTH-1:0] bus;
      logic [ROWS*8*BYTES-1:0] of_column;
      logic [7:0] bytes[WIDTH];
      place_t from_beat[ROWS];
      place_t column_place, wanted;
      bus = (8 * WIDTH)'(data);
      latched = latches[tail];
      for (int position = 0; position < WIDTH; position++) bytes[position] = bus[8*position+:8];
      for (int row = 0; row < ROWS; row++) from_beat[row] = row_places[row*PLACE_BITS+:PLACE_BITS] - data_place;
      for (int column = 0; column < COLUMNS; column++) begin
        column_place = column_places[column*PLACE_BITS+:PLACE_BITS];
        of_column = latched[column*ROWS*8*BYTES+:ROWS*8*BYTES];
        for (int row = 0; row < ROWS; row++)
          for (int part = 0; part < BYTES; part++) begin
            wanted = column_place + from_beat[row] + PLACE_BITS'(part);
            if (wanted < data_bytes) of_column[8*(row*BYTES+part)+:8] = bytes[POSITION_BITS'(wanted)];
          end
        latched[column*ROWS*8*BYTES+:ROWS*8*BYTES] = of_column;
      end
      latches[tail] <= latched;
    end

  always_ff @(posedge clock)
    if (reset) begin
      {was_start, is_fetching, head, tail, full} <= '0;
    end else begin
      was_start <= start;
      if (start) is_fetching <= 1;
      else if (fetches && is_last_beat && &ends) is_fetching <= 0;
      if (is_used_up) head <= head == LATCH_BITS'(LATCHES - 1) ? '0 : head + 1'b1;
      if (captures && completes) tail <= tail == LATCH_BITS'(LATCHES - 1) ? '0 : tail + 1'b1;
      full <= full + (LATCH_BITS + 1)'(captures && completes) - (LATCH_BITS + 1)'(is_used_up);
    end
endmodule
