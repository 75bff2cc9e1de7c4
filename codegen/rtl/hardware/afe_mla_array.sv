// The array: two feeds, the multipliers, the accumulators and their drain. A step fires when both inputs are latched.
//
// The accumulators hold a ring of tiles. A tile goes to the drain after its last step, and the steps go on in the next.
module afe_mla_array #(
    parameter int CLIENT = 0  // of the drain. The weights and the image have the next two.
) (
    input  logic       clock,
    input  logic       reset,
    input  logic       start,
    input  mac_t       command,
    output logic       busy,
    output read_t      drain_read,
    output read_t      weight_read,
    output read_t      image_read,
    input  logic [2:0] reads_granted,
    input  replies_t   replies,
    output write_t     write,
    input  logic       write_granted
);
  nest_t nest;
  drain_t drain_command;
  logic [LOOPS*LANE_BITS-1:0] unrolls;
  logic [COLUMNS*OUTPUT_LOOPS*LANE_BITS-1:0] column_indices;
  logic [ROWS*REDUCED_LOOPS*LANE_BITS-1:0] row_indices;

  assign nest = command.nest;
  assign drain_command = command.drain;
  assign unrolls = drain_command.unrolls;

  afe_mla_lanes #(.LANES(COLUMNS), .COUNT(OUTPUT_LOOPS)) columns (
      .clock, .start, .unrolls(unrolls[0+:OUTPUT_LOOPS*LANE_BITS]), .indices(column_indices)
  );
  afe_mla_lanes #(.LANES(ROWS), .COUNT(REDUCED_LOOPS)) rows (
      .clock, .start, .unrolls(unrolls[OUTPUT_LOOPS*LANE_BITS+:REDUCED_LOOPS*LANE_BITS]), .indices(row_indices)
  );

  // ---- Stage 1: multiply ----

  logic [ALL_LOOPS*INDEX_BITS-1:0] at, outer;
  logic [LEVELS-1:0] ends, carries;
  logic [COLUMNS*ROWS*8*IMAGE_LATCH_BYTES-1:0] image;
  logic [COLUMNS*ROWS*8*WEIGHT_BYTES-1:0] weights;
  logic [COLUMNS*SUM_BITS-1:0] results;
  logic is_stepping, image_is_ready, weights_are_ready, fires, stalls;
  logic ends_image, ends_weights, ends_tile, is_fresh, is_revisit;
  logic [OUTPUT_LOOPS*INDEX_BITS-1:0] tile_first;
  logic [LEVELS*SLOT_BITS-1:0] slots;  // within the tile, at which each level's iteration started
  logic [1:0] image_part_shift;
  slot_t next_slot, tile_slot, tile_number, tiles_waiting;

  afe_mla_nest steps (
      .clock, .reset, .nest, .skipped(LEVEL_BITS'(0)), .inner(command.tile_levels), .advance(fires), .at, .outer, .ends
  );
  afe_mla_feed #(
      .CLIENT(CLIENT + 1), .BYTES(WEIGHT_BYTES), .PART_BYTES(WEIGHT_BYTES), .LATCHES(WEIGHT_LATCHES),
      .READS(WEIGHT_READS), .WIDTH(WEIGHT_PORT_BYTES)
  ) weight_feed (
      .clock, .reset, .start(start && command.has_weights), .nest, .levels(command.weight_levels), .part_shift(2'b0),
      .stream(command.weights), .unrolls, .column_indices, .row_indices,
      .read(weight_read), .read_granted(reads_granted[1]), .replies,
      .is_ready(weights_are_ready), .values(weights), .is_used_up(fires && ends_weights && command.has_weights)
  );
  afe_mla_feed #(
      .CLIENT(CLIENT + 2), .BYTES(IMAGE_LATCH_BYTES), .PART_BYTES(IMAGE_BYTES), .LATCHES(IMAGE_LATCHES),
      .READS(IMAGE_READS), .WIDTH(IMAGE_PORT_BYTES)
  ) image_feed (
      .clock, .reset, .start, .nest, .levels(command.image_levels), .part_shift(image_part_shift),
      .stream(command.image), .unrolls, .column_indices, .row_indices,
      .read(image_read), .read_granted(reads_granted[2]), .replies,
      .is_ready(image_is_ready), .values(image), .is_used_up(fires && ends_image)
  );
  afe_mla_multipliers multipliers (
      .clock, .fires, .at, .stop(nest.stop), .column_indices, .row_indices,
      .taps_down(unrolls[LOOP_FY*LANE_BITS+:LANE_BITS]),
      .combine(drain_command.combine), .y_window(command.y), .x_window(command.x), .fill(command.fill),
      .image, .image_size(command.image.size), .image_is_signed(command.image.is_signed),
      .weights, .weight_size(command.weights.size), .weights_are_signed(command.weights.is_signed),
      .has_weights(command.has_weights), .image_part_shift, .results
  );

  // The levels that start again or move on after this step.
  assign carries = ends ^ (ends + 1'b1);
  assign ends_image = &(ends | {LEVELS{1'b1}} << command.image_levels);
  assign ends_weights = &(ends | {LEVELS{1'b1}} << command.weight_levels);
  assign ends_tile = &(ends | {LEVELS{1'b1}} << command.tile_levels) && command.ends_tile;
  assign fires = is_stepping && image_is_ready && (weights_are_ready || !command.has_weights)
      && tiles_waiting < command.tiles && !stalls;

  always_comb begin : locate_tile
    index_t first;
    is_fresh = 1;
    is_revisit = 0;
    for (int loop = 0; loop < OUTPUT_LOOPS; loop++)
      tile_first[loop*INDEX_BITS+:INDEX_BITS] = command.tile_first[loop] + outer[loop*INDEX_BITS+:INDEX_BITS];
    for (int loop = OUTPUT_LOOPS; loop < ALL_LOOPS; loop++) begin
      first = command.tile_first[loop] + outer[loop*INDEX_BITS+:INDEX_BITS];
      if (at[loop*INDEX_BITS+:INDEX_BITS] != first) is_fresh = 0;
      if (first != 0) is_revisit = 1;
    end
    next_slot = 0;
    for (int level = 0; level < LEVELS; level++)
      if (carries[level] && !ends[level]) next_slot = slots[level*SLOT_BITS+:SLOT_BITS] + command.slot_strides[level];
  end

  // ---- Stage 2: accumulate ----

  logic [COLUMNS*SUM_BITS-1:0] sums[DEPTH];
  logic [COLUMNS*SUM_BITS-1:0] old_sums, drained_sums;
  logic has_results, results_are_fresh, results_end_tile;
  slot_t results_slot, drained_slot;
  tile_t tile;
  logic drain_has_room, drain_reads, frees_tile, is_draining;

  // With one read port, the drain goes first.
  assign stalls = has_results && (SUMS_SHARE_PORT && drain_reads || results_end_tile && !drain_has_room);
  assign old_sums = sums[DEPTH_BITS'(SUMS_SHARE_PORT && drain_reads ? drained_slot : results_slot)];
  assign drained_sums = SUMS_SHARE_PORT ? old_sums : sums[DEPTH_BITS'(drained_slot)];
  assign busy = is_stepping || has_results || is_draining;

  always_ff @(posedge clock)
    if (has_results && !stalls) begin : accumulate
      logic [COLUMNS*SUM_BITS-1:0] updated;
      updated = results_are_fresh ? results : old_sums;
      if (!results_are_fresh)
        for (int column = 0; column < COLUMNS; column++)
          updated[column*SUM_BITS+:SUM_BITS] =
              combined(drain_command.combine, updated[column*SUM_BITS+:SUM_BITS], results[column*SUM_BITS+:SUM_BITS]);
      sums[DEPTH_BITS'(results_slot)] <= updated;
    end

  afe_mla_drain #(.CLIENT(CLIENT), .READS(DRAIN_READS), .TILES(16), .HAS_POST(ARRAY_HAS_POST)) drain (
      .clock, .reset, .command(drain_command), .column_indices,
      .push(has_results && results_end_tile && !stalls), .pushed(tile), .has_room(drain_has_room), .busy(is_draining),
      .reads_sums(drain_reads), .slot(drained_slot), .sums(drained_sums), .frees_tile,
      .read(drain_read), .read_granted(reads_granted[0]), .replies, .write, .write_granted
  );

  always_ff @(posedge clock)
    if (fires) begin
      results_slot <= tile_slot + command.first_slot + slots[SLOT_BITS-1:0];
      results_are_fresh <= is_fresh;
      results_end_tile <= ends_tile;
      tile <= {tile_first, tile_slot, is_revisit};
    end

  always_ff @(posedge clock)
    if (reset) begin
      {is_stepping, has_results, slots, tile_slot, tile_number, tiles_waiting} <= '0;
    end else begin
      if (start) is_stepping <= 1;
      else if (fires && &ends) is_stepping <= 0;
      if (!stalls) has_results <= fires;
      if (fires)
        for (int level = 0; level < LEVELS; level++)
          if (carries[level]) slots[level*SLOT_BITS+:SLOT_BITS] <= next_slot;
      tiles_waiting <= tiles_waiting + SLOT_BITS'(fires && ends_tile) - SLOT_BITS'(frees_tile);
      if (fires && ends_tile) begin
        // A command waits for its drains, so the next can start the ring afresh, with tiles of another size.
        if (&ends || tile_number + 1'b1 == command.tiles) {tile_number, tile_slot} <= '0;
        else {tile_number, tile_slot} <= {tile_number + 1'b1, tile_slot + command.tile_slots};
      end
    end
endmodule
