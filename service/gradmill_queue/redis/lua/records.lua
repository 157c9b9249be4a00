-- The operations of `RecordStore`. A version of '*', or a count of -1, stands for any.

-- A failover or a crash can take a log's newest entries away, and others then take their places.
-- Either gives Redis a new replication id. As part of a version, that makes every process read a
-- study or an ask again, and stops it from appending to what it remembers.
local function history_of(record)
  if string.match(record, '^job:') then return '' end
  return string.match(call('INFO', 'replication'), 'master_replid:(%x+)') or ''
end

-- Records of release 0.1.0 have no version, and an ask's head is its `shape`.
local function version_of(record)
  local owner, version = fields(record, 'owner', 'version')
  return owner and (version or '0') .. history_of(record) or ''
end

function ops.get(record, owner, with_body, entries_from)
  local holder, quota, created, head, shape, blob =
    fields(record, 'owner', 'store', 'created', 'head', 'shape', 'blob')
  if holder ~= owner then return nil end
  return {
    version_of(record), quota, created or '0', call('PEXPIRETIME', prefix .. record),
    call('LLEN', entries_of(record)), head or shape or '',
    entries_from == '-1' and {} or call('LRANGE', entries_of(record), entries_from, -1),
    with_body == '1' and fields(record, 'body') or '', with_body == '1' and blob or '',
  }
end

local function terms_hold(record, if_version, if_count)
  return (if_version == '*' or if_version == version_of(record))
    and (if_count == '-1' or tonumber(if_count) == call('LLEN', entries_of(record)))
end

function ops.put(record, owner, if_version, if_count, ttl, other, other_version,
                 quota, version, shared, head, size, body, blob)
  local holder, old_quota, line, old_blob = fields(record, 'owner', 'store', 'line', 'blob')
  if (holder and holder ~= owner) or not terms_hold(record, if_version, if_count)
      or (other ~= '' and fields(other, 'version') ~= other_version) then
    return {'conflict', ''}
  end
  local more = old_quota == quota and {0, size - select(3, parse_line(line))} or {1, size}
  local lacking = shortage_after_sweep(quota, owner, shared, unpack(more))
  if lacking then return {lacking, quota} end
  require_whole(blob)
  local expires = ttl ~= '' and now + ttl or holder and call('PEXPIRETIME', prefix .. record)
  call('HSET', prefix .. record, 'owner', owner, 'shared', shared, 'version', version,
    'head', head, 'body', body, 'blob', blob)
  each_chunk(old_blob, 'UNLINK')
  call('UNLINK', entries_of(record))
  add_to_listing(record, owner, now_us)
  if quota == 'repeats' then call('ZREM', index(record, owner), record) end
  charge(record, quota, size, expires or config.never)
  return {'accepted', expires or config.never}
end

function ops.append(record, owner, if_version, if_count, ttl, room, entry)
  local holder, quota, shared = fields(record, 'owner', 'store', 'shared')
  if holder ~= owner then return {'conflict', ''} end
  local lacking = shortage_after_sweep(quota, owner, shared, 0, tonumber(room))
  if lacking then return {lacking, quota} end
  -- The sweep may have ended an overdue job.
  local quota, line, lane, message = fields(record, 'store', 'line', 'lane', 'entry')
  local due = line and call('ZSCORE', prefix .. 'ledger:' .. quota, line)
  if not (due and terms_hold(record, if_version, if_count)) then return {'conflict', ''} end
  -- A job that gets answers cannot kill workers for ever, so its deliveries count from 1 again.
  local lease = quota == 'queue' and lease_of(lane, message)
  if lease and lease[4] > 1 then refund_delivery(lane, lease, lease[3], 1) end
  local count = call('RPUSH', entries_of(record), entry)
  call('HINCRBY', prefix .. record, 'logged', #entry)
  local expires = call('PEXPIRETIME', prefix .. record)
  if ttl ~= '' then expires, due = now + ttl, nil end
  charge(record, quota, select(3, parse_line(line)) + #entry, expires, due)
  return {'accepted', count}
end

function ops.list(kind, owner, before, limit)
  return call('ZREVRANGEBYSCORE', index(kind, owner), before, 0, 'WITHSCORES', 'LIMIT', 0, limit)
end

function ops.delete(record, owner)
  if fields(record, 'owner') ~= owner then return 0 end
  erase(record)
  return 1
end

function ops.transfer(record, owner, target, heir)
  local holder, quota, line = fields(record, 'owner', 'store', 'line')
  if holder ~= owner or call('RENAMENX', prefix .. record, prefix .. target) == 0 then return 0 end
  if call('EXISTS', entries_of(record)) == 1 then
    call('RENAME', entries_of(record), entries_of(target))
  end
  call('HSET', prefix .. target, 'owner', heir)
  add_to_listing(target, heir, now_us)
  charge(target, quota, select(3, parse_line(line)), call('PEXPIRETIME', prefix .. target))
  return 1
end

function ops.set(...)
  return call('SET', ...)
end

-- A full Redis stops a script only at its first write, and only if that write needs memory. So
-- whatever keeps paid rewards, or carries accepted work to its end, begins with a write that needs
-- none. That write also fails in a Redis that refuses all writes, which then does not look ready.
local may_be_refused = {submit = true, put = ARGV[9] ~= 'repeats', get = true}
if not may_be_refused[ARGV[1]] then call('DEL', prefix .. 'nothing') end
return ops[ARGV[1]](unpack(ARGV, 2))
