// Writes a vector to memory, at the width of the target's elements. Lanes beyond the tensor's edge are masked.
module afe_mla_writer #(
    parameter int LANES = COLUMNS
) (
    input  logic                                      clock,
    input  logic                                      reset,
    input  stream_t                                   stream,
    input  logic [LOOPS*LANE_BITS-1:0]                unrolls,
    input  logic [OUTPUT_LOOPS*INDEX_BITS-1:0]        stops,
    input  logic [LANES*OUTPUT_LOOPS*LANE_BITS-1:0]   column_indices,
    input  logic                                      has_vector,
    input  logic [LANES*SUM_BITS-1:0]                 values,
    input  logic [OUTPUT_LOOPS*INDEX_BITS-1:0]        vector_at,
    input  logic                                      vector_is_last,  // of its tile
    output logic                                      takes,
    output logic                                      finishes_tile,
    output write_t                                    write,
    input  logic                                      write_granted
);
  localparam int ROOM = LANES * SUM_BYTES > WRITE_BYTES ? LANES * SUM_BYTES : WRITE_BYTES;

  logic [8*ROOM-1:0] bytes;
  logic [ROOM-1:0] mask;
  logic [OUTPUT_LOOPS*INDEX_BITS-1:0] at;
  logic is_writing, is_last_vector, is_last_beat, finishes;
  logic [PORTS-1:0] port;
  beat_t beat;
  place_t place;

  afe_mla_stream beats (
      .clock, .reset, .is_active(is_writing), .stream, .unrolls, .at((LOOPS * INDEX_BITS)'(at)), .offset(2'b0),
      .advance(write_granted), .port, .beat, .place, .is_last(is_last_beat)
  );

  always_comb begin
    write = '0;
    if (is_writing) write = {port, beat, WRITE_BYTES'(mask >> place), (8 * WRITE_BYTES)'(bytes >> 8 * place)};
  end

  assign finishes = write_granted && is_last_beat;
  assign takes = has_vector && (!is_writing || finishes);
  assign finishes_tile = finishes && is_last_vector;

  always_ff @(posedge clock)
    if (takes) begin : narrow
      logic is_inside;
      lane_t index;
      {at, is_last_vector} <= {vector_at, vector_is_last};
      for (int column = 0; column < LANES; column++) begin
        is_inside = 1;
        for (int loop = 0; loop < OUTPUT_LOOPS; loop++) begin
          index = column_indices[(column*OUTPUT_LOOPS+loop)*LANE_BITS+:LANE_BITS];
          if (vector_at[loop*INDEX_BITS+:INDEX_BITS] + INDEX_BITS'(index) >= stops[loop*INDEX_BITS+:INDEX_BITS])
            is_inside = 0;
        end
        case (stream.size)
          1:       {mask[column], bytes[8*column+:8]} <= {is_inside, values[column*SUM_BITS+:8]};
          2:       {mask[2*column+:2], bytes[16*column+:16]} <= {{2{is_inside}}, values[column*SUM_BITS+:16]};
          default: {mask[4*column+:4], bytes[32*column+:32]} <= {{4{is_inside}}, values[column*SUM_BITS+:32]};
        endcase
      end
    end

  always_ff @(posedge clock)
    if (reset) is_writing <= 0;
    else if (takes || finishes) is_writing <= takes;
endmodule
