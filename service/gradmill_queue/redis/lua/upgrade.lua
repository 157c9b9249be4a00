-- Release 0.1.0 wrote the same records, but no indexes. Each sweep adds a batch to them.
local function upgrade()
  if fields('upgraded', 'all') then return end
  local finished = true
  for quota, bound in pairs(config.bounds) do
    local cursor = fields('upgraded', quota)
    if cursor ~= '0' then
      local found = call('ZSCAN', prefix .. 'ledger:' .. quota, cursor or 0, 'COUNT', SWEEP)
      for at = 1, #found[2], 2 do
        local record, owner = parse_line(found[2][at])
        local line, created, api, entry, told =
          fields(record, 'line', 'created', 'api', 'entry', 'told')
        if line and not created and (api or '') == '' then
          local ms = entry and string.match(entry, '%d+') or found[2][at + 1] - config.result_ttl
          -- Pages need times that differ.
          created = ms * 1000 + at % 1000
          if not told then add_to_listing(record, owner, created) end
          if bound.evicts then call('ZADD', index(quota, owner), 'NX', created, record) end
          for _, name in ipairs({record, quota}) do
            keep_until(index(name, owner), call('PEXPIRETIME', prefix .. record))
          end
        end
      end
      call('HSET', prefix .. 'upgraded', quota, found[1])
      finished = finished and found[1] == '0'
    end
  end
  if finished then call('HSET', prefix .. 'upgraded', 'all', 1) end
  call('PEXPIRE', prefix .. 'upgraded', config.result_ttl)
end
